// Reading the small text files of /proc and of the cgroup file systems.
// Locking: none.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace shmpool::text {

// The contents of a file; empty if it is absent or not ours to read.
std::string of(const std::string& path);
// If `error` says that no descriptor is left, throws one that names the remedy and no file.
void throw_if_out_of_descriptors(const std::system_error& error);

std::vector<std::string> split(const std::string& text, char separator);
std::optional<uint64_t> number(std::string_view text);
// The number on the line that starts with `key`, after `skipped` other columns.
std::optional<uint64_t> field(const std::string& text, const std::string& key, int skipped = 0);

}  // namespace shmpool::text
