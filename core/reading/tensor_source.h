// What a load reads from.
#pragma once

#include <string>

#include "format/safetensors.h"
#include "io/files.h"
#include "reading/fetcher.h"
#include "reading/held_files.h"
#include "state/index.h"

namespace shardkeep {

struct WantedBox {
  const TensorInfo* tensor;  // as `find` gave it
  View destination;
};

class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual const Path& path() const = 0;
  virtual const Index& index() const = 0;
  // Looks through aliases. Null if there is none.
  virtual const TensorInfo* find(const std::string& name) const = 0;
  // Fills a box of a tensor that `find` gave.
  virtual void read(const TensorInfo& tensor, const View& destination) = 0;

  // Lets it change its index to suit an object that is to be filled from it.
  virtual void suit(Object& /*destination*/) {}
  // Keeps the files that those reads need from being taken away, as far as it can. Returns what
  // tells whether other ranks have the same, if that is in doubt.
  virtual HeldFiles::Stamps hold_files_of(const std::vector<WantedBox>& /*reads*/) { return {}; }
  // Takes all the reads that are to come, and gives them in the order in which to make them. It may
  // download them ahead, into `room`.
  virtual std::vector<WantedBox> expect(std::vector<WantedBox> reads, const Fetcher::Room& /*room*/,
                                        const Fetcher::OnWait& /*on_wait*/) {
    return reads;
  }
  // Whether its files would go from under it if they were removed.
  virtual bool may_be_lost() const { return false; }
  // Before reads that cannot be taken back: throws taken_away if a file is lost or was written to.
  virtual void check_present() const {}
  // After the last read: likewise if one was written to.
  virtual void check_unchanged() const {}
};

// The bytes of its file between which a box of the piece lies.
std::pair<std::uint64_t, std::uint64_t> range_of(const StoredPiece& piece, const Box& box);

// The destination is on the host, and lies within the piece.
void read_piece(InputFile& file, const StoredPiece& piece, const View& destination);

}  // namespace shardkeep
