#include "limits/text.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <sstream>

#include "os/os.h"

namespace shmpool::text {
namespace {

std::string_view from(std::string_view text, size_t position) {
  return text.substr(std::min(position, text.size()));
}

std::string_view unindented(std::string_view text) {
  return from(text, text.find_first_not_of(" \t"));
}

}  // namespace

std::string of(const std::string& path) {
  try {
    return os::read_text(path).value_or("");
  } catch (const std::system_error& error) {
    throw_if_out_of_descriptors(error);
    throw;
  }
}

void throw_if_out_of_descriptors(const std::system_error& error) {
  const int code = error.code().value();
  if (code != EMFILE && code != ENFILE) return;
  throw std::system_error(
      error.code(),
      std::string("shmpool could not check how much memory is left, because no file descriptor is"
                  " free. Close some files, or raise ") +
          (code == EMFILE ? "ulimit -n" : "the machine's fs.file-max (ulimit -n does not help)"));
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::optional<uint64_t> number(std::string_view text) {
  text = unindented(text);
  uint64_t value = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value);
  return result.ec == std::errc() ? std::optional(value) : std::nullopt;
}

std::optional<uint64_t> field(const std::string& text, const std::string& key, int skipped) {
  const auto at = ("\n" + text).find("\n" + key + " ");
  if (at == std::string::npos) return {};
  std::string_view rest = unindented(from(text, at + key.size()));
  for (; skipped > 0; --skipped) rest = unindented(from(rest, rest.find(' ')));
  return number(rest);
}

}  // namespace shmpool::text
