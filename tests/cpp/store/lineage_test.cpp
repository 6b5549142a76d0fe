#include "store/lineage.h"

#include <deque>
#include <numeric>

#include "support/sample_checkpoint.h"
#include "support/simulated_disk.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class Descending : public testing::Test {
 protected:
  static Path at(const char* run, std::int64_t step) {
    return fmt::format("/{}/checkpoint-{}", run, step);
  }

  Lineage* start() { return &jobs.emplace_back(disk); }

  Lineage* resume(const char* run) {
    Lineage* job = start();
    job->add(read_manifest(disk, Catalog(disk).list(Path("/") / run).front().path));
    job->note_resume();
    return job;
  }

  Lineage* roll_back(const Path& checkpoint) {
    Lineage* job = start();
    const Manifest manifest = read_manifest(disk, checkpoint);
    job->add(manifest);
    job->note_rollback(manifest, checkpoint.parent_path(),
                       Catalog(disk).list(checkpoint.parent_path()));
    return job;
  }

  void save(Lineage* job, const char* run, const std::vector<int>& steps, std::int64_t keep = 0) {
    for (const int step : steps) {
      save_sample(disk,
                  {.target = at(run, step), .step = step, .lineage = job, .retention = {keep}});
    }
  }

  void copy(const Path& from, const Path& to) { write_tree(disk, to, read_tree(disk, from)); }

  void edit(const Path& checkpoint, const std::function<void(Manifest&)>& change) {
    Manifest manifest = read_manifest(disk, checkpoint);
    change(manifest);
    disk.replace_bytes(checkpoint / kManifestName, encode_manifest(manifest));
  }

  // Newest first.
  std::vector<std::int64_t> steps(const char* run = "store") {
    std::vector<std::int64_t> found;
    for (const Listing& listing : Catalog(disk).list(Path("/") / run))
      found.push_back(listing.step);
    return found;
  }

  std::string doubt() {
    const std::vector<Listing> all = Catalog(disk).list("/store");
    return explain_doubt(all[0].path, read_manifest(disk, all[0].path), all).value_or("");
  }

  SimulatedDisk disk;
  std::deque<Lineage> jobs;
};

TEST_F(Descending, ACopiedDescendantIsNewerThoughItsHostsClockIsBehind) {
  save(start(), "store", {2, 4, 6});
  edit(at("store", 6), [](Manifest& manifest) { manifest.moment.clock += 86'400'000'000; });
  save(resume("store"), "scratch", {13});
  copy(at("scratch", 13), at("store", 13));
  EXPECT_THAT(steps(), ElementsAre(13, 6, 4, 2));
  EXPECT_EQ(doubt(), "");
  save(resume("store"), "store", {14}, 2);
  EXPECT_THAT(steps(), ElementsAre(14, 13));
}

TEST_F(Descending, AnotherBranchIsNeverPrunedAndTakesNoPlace) {
  Lineage* first = start();
  save(first, "store", {2});
  save(resume("store"), "scratch", {26});
  save(first, "store", {4});
  copy(at("scratch", 26), at("store", 26));
  EXPECT_THAT(doubt(), HasSubstr("another run or branch than checkpoint-26 (step 26)"));
  save(first, "store", {6, 8}, 2);
  save(resume("store"), "store", {10}, 2);
  save(roll_back(at("store", 10)), "store", {12}, 2);
  EXPECT_THAT(steps(), ElementsAre(12, 10, 26));
}

TEST_F(Descending, ARollbackWinsAndItsAbandonedFutureGoes) {
  save(start(), "store", {2, 4});
  save(resume("store"), "store", {6});
  copy(at("store", 6), at("backup", 6));
  save(roll_back(at("store", 2)), "store", {3}, 1);
  EXPECT_THAT(steps(), ElementsAre(3));
  copy(at("backup", 6), at("store", 6));
  EXPECT_THAT(steps(), ElementsAre(3, 6));
  EXPECT_EQ(doubt(), "");
}

TEST_F(Descending, ARollbackSetsAsideOnlyWhatWasThereToBeSeen) {
  save(start(), "store", {2, 4});
  save(resume("store"), "scratch", {26});
  Lineage* job = roll_back(at("store", 2));
  copy(at("scratch", 26), at("store", 26));
  save(job, "store", {3}, 1);
  EXPECT_THAT(steps(), ElementsAre(3, 26));
}

TEST_F(Descending, WhatALoadFoundDamagedStaysIfItMayBeACopyOnItsWay) {
  save(start(), "store", {2});
  Lineage* job = resume("store");
  save(resume("store"), "scratch", {4, 5, 6});
  Catalog catalog(disk);
  for (const int step : {4, 5, 6}) {
    copy(at("scratch", step), at("store", step));
    catalog.note_damaged(read_manifest(disk, at("store", step)).id);
  }
  disk.remove(at("store", 5) / read_manifest(disk, at("store", 5)).files[0].name);
  // Tools that fetch ranges in parallel give a file its size before its bytes.
  const FileRecord altered = read_manifest(disk, at("store", 4)).files[0];
  disk.replace_bytes(at("store", 4) / altered.name, std::string(altered.bytes, 'x'));
  save(job, "store", {3});
  PosixStore store(disk);
  prune(store, catalog, at("store", 3), read_manifest(disk, at("store", 3)).ancestry,
        {.newest = 1});
  EXPECT_THAT(steps(), ElementsAre(3, 6, 5, 4));
}

TEST_F(Descending, SoDoesALaterOneOfTheJobThatWasResumed) {
  save(start(), "scratch", {2, 6});
  copy(at("scratch", 2), at("store", 2));
  Lineage* job = resume("store");
  copy(at("scratch", 6), at("store", 6));
  const Manifest arriving = read_manifest(disk, at("store", 6));
  disk.remove(at("store", 6) / arriving.files[0].name);
  Catalog catalog(disk);
  catalog.note_damaged(arriving.id);
  save(job, "store", {3});
  PosixStore store(disk);
  prune(store, catalog, at("store", 3), read_manifest(disk, at("store", 3)).ancestry,
        {.newest = 1});
  EXPECT_THAT(steps(), ElementsAre(3, 6));
}

TEST_F(Descending, Format1GoesByItsTimeAndIsInDoubtIfItsSequenceDisagrees) {
  const auto as_format_1 = [&](int step, const char* time, int sequence) {
    edit(at("store", step), [&](Manifest& manifest) {
      manifest.created = fmt::format("2020-01-01T{}Z", time);
      manifest.sequence = sequence;
    });
    const Path file = at("store", step) / kManifestName;
    disk.replace_bytes(file,
                       resealed(read_whole_file(disk, file, UINT32_MAX), "\"clock\"", "\"no\""));
  };
  save(start(), "store", {26, 3, 6});
  as_format_1(6, "10:00:00", 3);
  as_format_1(3, "10:00:00", 4);
  as_format_1(26, "11:00:00", 3);
  EXPECT_THAT(steps(), ElementsAre(26, 3, 6));
  EXPECT_THAT(doubt(), HasSubstr("another run or branch than checkpoint-3"));
  save(resume("store"), "store", {27}, 1);
  EXPECT_THAT(steps(), ElementsAre(27, 3));
}

TEST_F(Descending, AForkThatSavesElsewhereRollsNothingBack) {
  save(start(), "main", {6, 26});
  Lineage* fork = roll_back(at("main", 6));
  save(fork, "store", {7});
  copy(at("main", 26), at("store", 26));
  save(fork, "store", {8}, 1);
  EXPECT_THAT(steps(), ElementsAre(8, 26));
}

TEST_F(Descending, TheSequenceIsAboveEverySiblingAndAncestor) {
  save(start(), "store", {1, 2});
  save(start(), "store", {3});
  save(resume("store"), "scratch", {4});
  EXPECT_EQ(read_manifest(disk, at("scratch", 4)).sequence, 4);
}

TEST_F(Descending, ALongRunIsListedInOrderByAllThreadsThatShareItOut) {
  std::vector<int> saved(300);
  std::iota(saved.begin(), saved.end(), 1);
  save(start(), "store", saved);
  EXPECT_EQ(steps(), std::vector<std::int64_t>(saved.rbegin(), saved.rend()));
}

}  // namespace
}  // namespace shardkeep
