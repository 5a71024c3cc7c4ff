-- Linux's errors, as a system call returns them.

return {
  EPERM = -1,
  ENOENT = -2,
  EBADF = -9,
  EACCES = -13,
  EFAULT = -14,
  EBUSY = -16,
  EEXIST = -17,
  EXDEV = -18,
  ENOTDIR = -20,
  EISDIR = -21,
  EINVAL = -22,
  ERANGE = -34,
  ENAMETOOLONG = -36,
  ENOTEMPTY = -39,
  ELOOP = -40,
  EADDRINUSE = -98,
}
