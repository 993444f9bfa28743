#include "os/pagemap.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <string_view>

#include "os/errors.h"

namespace shmpool::os {
namespace {

// Removes the text up to the next `separator` from `text`, and returns it.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

uintptr_t hexadecimal(std::string_view digits) {
  uintptr_t value = 0;
  std::from_chars(std::to_address(digits.begin()), std::to_address(digits.end()), value, 16);
  return value;
}

File open_to_read(const std::string& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (const int error = errno; fd < 0) fail_to(error, "open " + path);
  return File::adopt(fd);
}

}  // namespace

std::vector<MappedRange> mapped_ranges(const std::string& process) {
  const std::string maps = read_text(process + "/maps").value_or("");
  std::vector<MappedRange> ranges;
  for (std::string_view rest = maps; !rest.empty();) {
    std::string_view line = take_until(rest, '\n');
    MappedRange& range = ranges.emplace_back();
    range.start = hexadecimal(take_until(line, '-'));
    range.end = hexadecimal(take_until(line, ' '));
    range.is_private_data = take_until(line, ' ') == "rw-p";
  }
  return ranges;
}

PageMap::PageMap(const std::string& process) : file_(open_to_read(process + "/pagemap")) {}

void PageMap::read(uintptr_t start, std::span<PageState> into) const {
  if (!file_.read_at(start / page_size() * sizeof(PageState), std::as_writable_bytes(into))) {
    std::ranges::fill(into, PageState());
  }
}

}  // namespace shmpool::os
