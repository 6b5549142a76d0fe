// Random tensors, saved in one random layout through real files and loaded in another.
#include <algorithm>
#include <array>
#include <deque>

#include "support/sample_checkpoint.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class Resharding : public InDirectory {
 protected:
  struct Whole {
    TensorInfo info;
    std::vector<std::byte> bytes;
  };
  struct Held {
    int rank;
    View view;
  };

  Whole random_tensor(std::size_t number) {
    constexpr std::array kDtypes{"U8", "BF16", "F32", "C64", "F8_E4M3", "F4"};
    const Shape shape = dice.shape(dice.one_in(4) ? 0 : 1);
    // F4 has no scalars.
    const char* dtype = kDtypes.at(dice.roll(0, std::ssize(kDtypes) - (shape.empty() ? 2 : 1)));
    Whole whole{make_tensor_info(fmt::format("model/{}", number), dtype, shape, SK_ERROR_CALL)};
    whole.bytes.resize(whole.info.bytes());
    for (std::byte& byte : whole.bytes) byte = static_cast<std::byte>(dice.roll(1, 255));
    return whole;
  }

  // Flat ranges as FSDP1 and DeepSpeed have them, or boxes from cuts along any dimensions.
  std::vector<Held> random_layout(const TensorInfo& info, int ranks) {
    const Box whole = Box::whole(info.shape);
    std::vector<Held> held;
    if (dice.one_in(2)) {
      for (std::int64_t rank = 0, begin = 0; rank < ranks; ++rank) {
        const std::int64_t left = whole.volume() - begin;
        const std::int64_t count = rank + 1 == ranks ? left : dice.roll(0, left);
        for (const Box& box : cut_flat_range(whole, begin, count)) {
          held.push_back({static_cast<int>(rank), random_memory(box, info.dtype.bytes)});
        }
        begin += count;
      }
      return held;
    }
    std::vector<Box> boxes{whole};
    for (int cut = 1; cut < 2 * ranks && !info.shape.empty(); ++cut) {
      Box& box = boxes[dice.roll(0, std::ssize(boxes) - 1)];
      const std::size_t d = dice.roll(0, std::ssize(info.shape) - 1);
      Box rest = box;
      box.sizes[d] = dice.roll(0, box.sizes[d]);
      rest.offsets[d] += box.sizes[d];
      rest.sizes[d] -= box.sizes[d];
      boxes.push_back(rest);
    }
    for (const Box& box : boxes) {
      if (box.volume() == 0 && box != whole) continue;
      held.push_back(
          {static_cast<int>(dice.roll(0, ranks - 1)), random_memory(box, info.dtype.bytes)});
    }
    return held;
  }

  // Zeroed. Packed, or with its dimensions in any order and gaps between its elements.
  View random_memory(const Box& box, std::int64_t width) {
    View view = View::packed(nullptr, box, width);
    std::int64_t elements = box.volume();
    if (dice.one_in(2)) {
      std::vector<std::int64_t> order = counting(0, std::ssize(box.sizes));
      elements = 1;
      while (!order.empty()) {
        const auto d = order.begin() + dice.roll(0, std::ssize(order) - 1);
        view.strides[*d] = elements * dice.roll(1, 2);
        elements = view.strides[*d] * box.sizes[*d];
        order.erase(d);
      }
    }
    view.data = memory.emplace_back(elements * width).data();
    return view;
  }

  // The slow way, which shares no code with the copies under test.
  static void put_elements(const Whole& whole, const View& view) {
    for (const std::int64_t position : positions(whole.info.shape, view.box)) {
      std::int64_t at = 0;
      std::int64_t rest = position;
      for (std::size_t d = view.strides.size(); d-- > 0; rest /= whole.info.shape[d]) {
        at += (rest % whole.info.shape[d] - view.box.offsets[d]) * view.strides[d];
      }
      std::memcpy(view.data + at * view.element_bytes, &whole.bytes[position * view.element_bytes],
                  view.element_bytes);
    }
  }

  void save(const std::vector<Whole>& tensors, int ranks) {
    Manifest manifest{{.ranks = ranks}};
    std::vector<std::vector<OutgoingPiece>> outgoing(ranks);
    for (const Whole& whole : tensors) {
      manifest.index.tensors.push_back(whole.info);
      const bool frozen = dice.one_in(4);
      for (const auto& [rank, view] : random_layout(whole.info, ranks)) {
        put_elements(whole, view);
        outgoing[rank].push_back({whole.info.name, whole.info.dtype, view, frozen});
      }
    }
    const std::unique_ptr<Transaction> transaction = PosixStore(files).begin(root / "saved");
    for (int rank = 0; rank < ranks; ++rank) {
      Writer writer(pool, lay_out_shared(outgoing[rank]), {files, rank, transaction->files()});
      writer.copy([] {});
      for (const FileRecord& file : writer.finish([] {})) manifest.files.push_back(file);
    }
    Catalog catalog(files);
    Lineage(files).commit(*transaction, catalog, manifest);
  }

  Dice dice;
  Pool pool{8 * kBlockBytes};
  std::deque<std::vector<std::byte>> memory;
};

TEST_F(Resharding, EveryElementArrivesAndNothingBesideItIsTouched) {
  for (int trial = 0; trial < trials(60); ++trial) {
    std::vector<Whole> tensors(dice.roll(1, 12));
    for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = random_tensor(i);
    files.remove(root / "saved");
    save(tensors, static_cast<int>(dice.roll(1, 7)));

    Checkpoint checkpoint(files, root / "saved");
    ASSERT_THAT(checkpoint.verify(), IsEmpty()) << "trial " << trial;
    checkpoint.open(std::nullopt, false);
    const int ranks = static_cast<int>(dice.roll(1, 7));
    for (const Whole& whole : tensors) {
      ASSERT_TRUE(*checkpoint.find(whole.info.name) == whole.info);
      memory.clear();
      const std::vector<Held> layout = random_layout(whole.info, ranks);
      for (const Held& held : layout) checkpoint.read(whole.info, held.view);
      const std::deque<std::vector<std::byte>> loaded = memory;
      for (std::vector<std::byte>& bytes : memory)
        std::fill(bytes.begin(), bytes.end(), std::byte{});
      for (const Held& held : layout) put_elements(whole, held.view);
      ASSERT_TRUE(loaded == memory) << "trial " << trial << ", " << whole.info.dtype.name << ' '
                                    << show_shape(whole.info.shape);
    }
  }
}

}  // namespace
}  // namespace shardkeep
