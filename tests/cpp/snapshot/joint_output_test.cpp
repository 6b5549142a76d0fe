// A file that all ranks write.
#include "snapshot/joint_output.h"

#include "io/file_system.h"
#include "support/support.h"

namespace shardkeep {
namespace {

using JointFiles = InDirectory;

TEST_F(JointFiles, AWriterNoticesBytesThatAnotherHasPutBack) {
  Files& files = posix_file_system();
  const std::vector<FileRun> first{{0, 2}, {4, 2}};
  const std::vector<FileRun> second{{2, 2}};
  JointOutput one(files, root / "file", first);
  JointOutput other(files, root / "file", second);
  for (const std::string_view text : {"a", "bef"}) one.append(std::as_bytes(std::span(text)));
  other.append(std::as_bytes(std::span(std::string_view("cd"))));
  EXPECT_EQ(read_whole_file(files, root / "file", 6), "abcdef");

  files.create_jointly(root / "file")->write(3, "", 1);
  EXPECT_NO_THROW(one.check_kept([] {}));
  EXPECT_THROW(other.check_kept([] {}), Error);
}

TEST_F(JointFiles, ARangeOutsideItsTensorOrItsFileIsDamage) {
  const TensorInfo tensor = make_tensor_info("model/weight", "F32", {3, 4}, SK_ERROR_CALL);
  const JointFile file{"model.safetensors", 48};
  EXPECT_EQ(pieces_in(file, {tensor.name, 2, 10, 8}, tensor).back().offset, 16);
  EXPECT_THROW(pieces_in(file, {tensor.name, 3, 10, 8}, tensor), Error);
  EXPECT_THROW(pieces_in(file, {tensor.name, 2, 10, 12}, tensor), Error);
}

}  // namespace
}  // namespace shardkeep
