/* What `moonpool fit` needs of a job's processes, beyond what /proc gives. */
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "script/vm/tables.h"
#include "tools/module/native.h"

int mp_signal_process(lua_State *L) {
  pid_t process = (pid_t)luaL_checkinteger(L, 1);
  luaL_argcheck(L, process > 1, 1, "one process expected");
  kill(process, (int)luaL_checkinteger(L, 2));
  return 0;
}

/* The two ends of a connection within this machine have each other's ports. */
static void add_socket(lua_State *L, const struct nlmsghdr *message) {
  const struct inet_diag_msg *found = NLMSG_DATA(message);
  int left = (int)(message->nlmsg_len - NLMSG_LENGTH(sizeof *found));
  for (const struct rtattr *part = (const struct rtattr *)(found + 1); RTA_OK(part, left);
       part = RTA_NEXT(part, left)) {
    if (part->rta_type != INET_DIAG_INFO) continue;
    struct tcp_info info = {0};
    memcpy(&info, RTA_DATA(part), mp_min(RTA_PAYLOAD(part), sizeof info));
    lua_pushnumber(L, found->idiag_inode);
    lua_newtable(L);
    MP_SET_NUMBER(L, "bytes", info.tcpi_bytes_received);
    MP_SET_NUMBER(L, "port", found->id.idiag_sport);
    MP_SET_NUMBER(L, "peer_port", found->id.idiag_dport);
    lua_settable(L, -3);
  }
}

static void add_family(lua_State *L, int line, unsigned char family) {
  struct {
    struct nlmsghdr header;
    struct inet_diag_req_v2 body;
  } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP},
               {family, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), .idiag_states = UINT32_MAX}};
  if (send(line, &request, sizeof request, 0) < 0) return;
  struct nlmsghdr reply[2048];
  for (int left; (left = (int)recv(line, reply, sizeof reply, 0)) > 0;) {
    for (const struct nlmsghdr *message = reply; NLMSG_OK(message, left); message = NLMSG_NEXT(message, left)) {
      if (message->nlmsg_type != SOCK_DIAG_BY_FAMILY) return;
      add_socket(L, message);
    }
  }
}

int mp_push_received_bytes(lua_State *L) {
  lua_newtable(L);
  int line = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (line < 0) return 1;
  add_family(L, line, AF_INET);
  add_family(L, line, AF_INET6);
  close(line);
  return 1;
}
