// Copies from one file system to another.
#pragma once

#include "io/file_system.h"

namespace shardkeep {

// Finishes the output.
void copy_content(InputFile& input, OutputFile& output);

// The file's directory is made if need be.
void copy_file(Files& from, const Path& source, FileSystem& to, const Path& target);

// Copies the files of a directory that `target` lacks.
void add_tree(Files& from, const Path& source, Files& to, const Path& target);

}  // namespace shardkeep
