// What a server needs beside a model's weights and config.
#pragma once

#include <map>
#include <string>

#include "cli/sources/source.h"

namespace shardkeep {

// By relative path: the content of the files that a Trainer or a hook has saved in the checkpoint
// for a tokenizer, a processor or a model's own code. People edit chat templates in place, so one
// that has changed is only warned of.
std::map<std::string, std::string> read_tokenizer_files(const Source& source, Names& warnings);

}  // namespace shardkeep
