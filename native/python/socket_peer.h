// The other end of a Unix socket, which only the kernel knows:
// https://man7.org/linux/man-pages/man7/sock_diag.7.html
#pragma once

#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>

#include "core/files.h"

namespace opscope::python {

// Both are inodes. 0 for any other file, and where the kernel does not say.
inline uint32_t peer_of_socket(uint32_t inode) {
  KeepErrno keep;
  struct {
    nlmsghdr head;
    unix_diag_req body;
  } question{{sizeof question, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0},
             {AF_UNIX, 0, 0, ~0u, inode, UDIAG_SHOW_PEER, {~0u, ~0u}}};
  struct {
    nlmsghdr head;
    unix_diag_msg body;
    nlattr attribute;
    uint32_t peer;
  } answer{};
  const int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
  if (kernel < 0) return 0;
  const bool is_answered =
      ::send(kernel, &question, sizeof question, 0) > 0 && recv(kernel, &answer, sizeof answer, 0) > 0;
  close(kernel);
  const bool has_peer =
      answer.head.nlmsg_type == SOCK_DIAG_BY_FAMILY && answer.attribute.nla_type == UNIX_DIAG_PEER;
  return is_answered && has_peer ? answer.peer : 0;
}

}  // namespace opscope::python
