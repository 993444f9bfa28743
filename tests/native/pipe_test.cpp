// Writing to a pipe without waiting. `make gvisor` runs these under gVisor too.
#include <fcntl.h>
#include <sys/socket.h>

#include "support.h"

TEST(write_at_once_never_waits_and_writes_whole_packets_or_nothing) {
  alarm(60);  // A write that waits would do so for good.
  std::mt19937_64 random(1);
  for (const int capacity : {4096, 8192, 65536}) {
    std::array<int, 2> ends{};
    CHECK(pipe(ends.data()) == 0 && fcntl(ends[1], F_SETPIPE_SZ, capacity) >= capacity);
    std::string unread;
    for (int round = 0; round < 48; ++round) {
      const int bits = 1 + (round % 16);
      for (int refusals = 0; refusals < 3;) {
        const std::string packet(100 + random_size(random, bits), static_cast<char>(random()));
        const bool written = os::write_at_once(ends[1], packet);
        CHECK(written || !unread.empty() || std::cmp_greater(packet.size(), capacity));
        if (written) unread += packet;
        refusals += written ? 0 : 1;
      }
      if (unread.empty()) continue;
      // Half of the rounds leave a page that has been read in part.
      const bool is_all = round % 2 == 0;
      std::string got(is_all ? unread.size() + 1 : 1 + (random() % unread.size()), 0);
      got.resize(read(ends[0], got.data(), got.size()));
      CHECK(is_all ? unread == got : unread.starts_with(got));
      unread.erase(0, got.size());
    }
    CHECK((static_cast<unsigned>(fcntl(ends[1], F_GETFL)) & O_NONBLOCK) == 0);
  }
}

TEST(write_at_once_refuses_a_socket_and_a_pipe_with_no_reader) {
  std::signal(SIGPIPE, SIG_IGN);
  std::array<int, 2> ends{};
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  CHECK(!os::write_at_once(ends[1], "packet"));
  CHECK(pipe(ends.data()) == 0 && close(ends[0]) == 0);
  CHECK(!os::write_at_once(ends[1], "packet"));
}
