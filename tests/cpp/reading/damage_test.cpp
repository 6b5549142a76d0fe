// Checkpoints whose bytes were damaged, and ones that were made to mislead.
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "store/posix/leftovers.h"
#include "support/sample_checkpoint.h"
#include "support/simulated_disk.h"
#include "support/support.h"

namespace shardkeep {
namespace {

class EveryByte : public testing::Test {
 protected:
  // Calls `damage` with each file's bytes and each position up to its end. Returns how often.
  int expect_caught(const std::function<bool(std::string& bytes, std::size_t at)>& damage) {
    SimulatedDisk disk;
    save_sample(disk, {.target = "/saved", .hook_files = {{"a/b", "from a hook"}, {"void", ""}}});
    Checkpoint whole(disk, "/saved");
    Dice dice;
    int cases = 0;
    for (const auto& [name, sound] : read_tree(disk, "/saved")) {
      if (name == kReadmeName) continue;  // nothing reads it
      for (std::size_t at = 0; at <= sound.size(); ++at) {
        if (!kSanitizer.empty() && !is_soak() && at > 0 && !dice.one_in(100)) continue;
        std::string bytes = sound;
        if (!damage(bytes, at)) continue;
        disk.replace_bytes(Path("/saved") / name, bytes);
        const Names problems = name == kManifestName ? refusal_of(disk) : whole.verify();
        EXPECT_TRUE(problems.size() == 1 && problems[0].starts_with(name)) << name << " at " << at;
        if (HasFailure()) return cases;
        ++cases;
      }
      disk.replace_bytes(Path("/saved") / name, sound);
    }
    EXPECT_THAT(Checkpoint(disk, "/saved").verify(), IsEmpty());
    return cases;
  }

  static Names refusal_of(FileSystem& disk) {
    const std::unique_ptr<sk_error> error(catch_errors([&] { read_manifest(disk, "/saved"); }));
    return error && error->code == SK_ERROR_DAMAGED ? Names{error->message} : Names();
  }
};

TEST_F(EveryByte, ThatIsFlippedIsCaught) {
  int cases = 0;
  for (int turn = 0; turn < (is_soak() && kSanitizer.empty() ? 8 : 1); ++turn) {
    cases += expect_caught([&](std::string& bytes, std::size_t at) {
      if (at == bytes.size()) return false;
      bytes[at] = static_cast<char>(bytes[at] ^ (1 << (at + turn) % 8));
      return true;
    });
  }
  RecordProperty("cases", cases);
}

TEST_F(EveryByte, AtWhichAFileIsCutOrExtendedIsCaught) {
  RecordProperty("cases", expect_caught([](std::string& bytes, std::size_t at) {
                   bytes.resize(at < bytes.size() ? at : at + 1, ' ');
                   return true;
                 }));
}

TEST(Shares, CheckEachAttachmentOnce) {
  SimulatedDisk disk;
  const FileTree written{{"a", "1"}, {"b", "22"}, {"c/d", "333"}, {"e", "4444"}};
  save_sample(disk, {.target = "/saved", .hook_files = written});
  for (const auto& [path, content] : written) disk.remove(Path("/saved") / path);
  std::multiset<std::string> problems;
  for (int share = 0; share < 3; ++share) {
    const Names found = Checkpoint(disk, "/saved").check_attachments(share, 3);
    EXPECT_FALSE(found.empty());
    problems.insert(found.begin(), found.end());
  }
  EXPECT_THAT(problems,
              ElementsAre("a is missing", "b is missing", "c/d is missing", "e is missing"));
}

// Each case makes a checkpoint point at a directory outside it, which the kernel watches.
class Hostile : public InDirectory {
 protected:
  Hostile() { write_tree(files, outside, {{"weights", "2"}, {"deeper/weights", "2"}}); }
  ~Hostile() override { ::close(watch_); }

  void expect_confined(const std::function<void()>& tamper) {
    const std::vector<std::function<void()>> uses{
        [&] { Checkpoint(files, checkpoint).verify(); },
        [&] { step_of_whole_sample(files, checkpoint); },
        [&] { complete_commit(files, Catalog(files).resolve(checkpoint).front()); },
        [&] { clear(); },
        [&] {
          save_sample(files, {.target = checkpoint,
                              .hook_files = {{"unet/weights", "3"}},
                              .earlier = FileSet{checkpoint, read_manifest(files, checkpoint).id}});
        },
        [&] { save_sample(files, {.target = checkpoint}); },
        [&] { prune_it(false); },
        [&] { prune_it(true); },
        [&] {
          files.rename(checkpoint / kManifestName, checkpoint / kTombstoneName);
          clear();
        }};
    for (std::size_t use = 0; use < uses.size(); ++use) {
      files.remove(run);
      save_sample(files, {.target = checkpoint, .hook_files = {{"old", "1"}}});
      manifest = save_sample(files, {.target = checkpoint, .hook_files = {{"unet/weights", "2"}}});
      write_tree(files, checkpoint, {{"notes", "a user's"}});
      files.create_directory(pending());
      tamper();
      EXPECT_FALSE(touches_outside([&] { message_of(uses[use]); })) << "use " << use;
    }
  }

  bool touches_outside(const std::function<void()>& action) {
    for (const Path& directory : {outside, outside / "deeper"}) {
      EXPECT_GE(::inotify_add_watch(watch_, directory.c_str(), IN_ALL_EVENTS), 0);
    }
    take_events();
    action();
    return take_events();
  }

  void edit_manifest(const std::string& from, const std::string& to) {
    const std::string text = read_whole_file(files, checkpoint / kManifestName, UINT32_MAX);
    files.remove(checkpoint / kManifestName);
    write_whole_file(files, checkpoint / kManifestName, resealed(text, from, to));
  }

  void replace_with_link(const Path& path, const Path& target) {
    files.remove(path);
    std::filesystem::create_symlink(target, path);
  }

  Path pending() const { return checkpoint / pending_name(manifest.id); }

  void clear() {
    Catalog catalog(files);
    clear_leftovers(files, catalog, run);
  }

  void prune_it(bool takes_foreign_files) {
    save_sample(files, {.target = run / "checkpoint-2",
                        .retention = {.newest = 1, .takes_foreign_files = takes_foreign_files}});
  }

  const Path outside = root / "outside";
  const Path run = root / "run";
  const Path checkpoint = run / "checkpoint-1";
  Manifest manifest;

 private:
  bool take_events() const {
    std::array<char, 4096> events{};
    bool any = false;
    while (::read(watch_, events.data(), events.size()) > 0) any = true;
    return any;
  }

  const int watch_ = ::inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
};

TEST_F(Hostile, TheWatchSeesAReadAndAListing) {
  EXPECT_TRUE(touches_outside([&] { files.open(outside / "deeper/weights"); }));
  EXPECT_TRUE(touches_outside([&] { files.list(outside); }));
}

TEST_F(Hostile, PathsThatLeadOutAreDamage) {
  for (const std::string& path :
       {std::string("../../outside/weights"), (outside / "weights").string(),
        std::string("unet/../../../outside/weights"), std::string("..\\u0000/x"),
        std::string(kManifestName)}) {
    for (const char* listed : {"unet/weights", "old"}) {
      const auto tamper = [&] {
        edit_manifest(fmt::format("\"{}\"", listed), fmt::format("\"{}\"", path));
        EXPECT_THAT(message_of([&] { read_manifest(files, checkpoint); }),
                    HasSubstr("impossible file"));
      };
      expect_confined(tamper);
      if (!kSanitizer.empty() && !is_soak()) return;
    }
  }
}

TEST_F(Hostile, IdsAndDataFilesWithSlashesAreDamage) {
  expect_confined([&] {
    edit_manifest(manifest.id, "x/../../../outside/deeper/");
    EXPECT_THAT(message_of([&] { read_manifest(files, checkpoint); }), HasSubstr("impossible id"));
  });
  expect_confined([&] { edit_manifest(manifest.files[0].name, "../../outside/weights"); });
}

TEST_F(Hostile, NoListedPathGoesThroughALink) {
  expect_confined([&] {
    replace_with_link(checkpoint / "unet", outside);
    edit_manifest("\"old\"", "\"unet/deeper/weights\"");
    EXPECT_THAT(Checkpoint(files, checkpoint).verify(), ElementsAre("unet/weights is missing"));
  });
}

TEST_F(Hostile, NothingIsMovedInThroughALink) {
  expect_confined([&] { replace_with_link(pending(), outside); });
  expect_confined([&] { replace_with_link(pending() / "unet", outside); });
}

TEST_F(Hostile, NothingIsMovedOutThroughALink) {
  expect_confined([&] {
    files.rename(checkpoint / "unet", pending() / "unet");
    replace_with_link(checkpoint / "unet", outside);
  });
}

TEST_F(Hostile, LocksAndScratchThatAreLinksAreNotFollowed) {
  for (const char* target : {"weights", "new"}) {
    expect_confined([&] { replace_with_link(checkpoint / kCommitLockName, outside / target); });
  }
  expect_confined([&] {
    replace_with_link(checkpoint / "_shardkeep-0123456789abcdef", outside);
    replace_with_link(checkpoint / "_shardkeep-0123456789abcdef.lock", outside / "weights");
  });
}

TEST_F(Hostile, APipeIsDamageAndIsNotWaitedFor) {
  for (const int which : {0, 1, 2}) {
    expect_confined([&] {
      const std::string name = Names{kManifestName, manifest.files[0].name, "unet/weights"}[which];
      files.remove(checkpoint / name);
      ASSERT_EQ(::mkfifo((checkpoint / name).c_str(), S_IRWXU), 0);
      EXPECT_THAT(message_of([&] { step_of_whole_sample(files, checkpoint); }),
                  HasSubstr(name + " is not a file"));
    });
  }
}

// As in Hugging Face's cache.
TEST_F(Hostile, FilesThatAreLinksAreReadButWhatTheyLeadToIsNeverChanged) {
  for (const bool prunes : {false, true}) {
    const Path blobs = root / fmt::format("blobs-{}", prunes);
    files.remove(run);
    manifest = save_sample(files, {.target = blobs, .step = 4, .hook_files = {{"state", "4"}}});
    const FileTree before = read_tree(files, blobs);
    create_directories(files, checkpoint);
    for (const auto& [name, bytes] : before) replace_with_link(checkpoint / name, blobs / name);
    EXPECT_EQ(step_of_whole_sample(files, checkpoint), 4);

    const Path target = prunes ? run / "checkpoint-2" : checkpoint;
    save_sample(files, {.target = target,
                        .hook_files = {{"state", "5"}},
                        .earlier = FileSet{checkpoint, manifest.id},
                        .retention = {.newest = 1}});
    EXPECT_EQ(read_tree(files, blobs), before);
    EXPECT_EQ(files.list(run).size(), 1);
    files.remove(blobs);
    step_of_whole_sample(files, target);
  }
}

}  // namespace
}  // namespace shardkeep
