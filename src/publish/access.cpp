#include "publish/access.h"

#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <string>

namespace reloom {
namespace {

constexpr const char* kAcl = "system.posix_acl_access";
constexpr const char* kDefaultAcl = "system.posix_acl_default";
constexpr const char* kNfsAcl = "system.nfs4_acl";

std::map<const char*, std::string> read_acls(const fs::path& path) {
  constexpr size_t kLargestAttribute = 65536;
  std::map<const char*, std::string> acls;
  for (const char* name : {kAcl, kDefaultAcl, kNfsAcl}) {
    std::string value(kLargestAttribute, '\0');
    const ssize_t size = ::getxattr(path.c_str(), name, value.data(), value.size());
    if (size < 0 && errno != ENODATA && errno != ENOTSUP) fail_system("read the ACL of", path);
    if (size > 0) acls[name] = value.substr(0, static_cast<size_t>(size));
  }
  return acls;
}

}  // namespace

bool can_match_ownership(const fs::path& folder) {
  struct stat status {};
  return ::stat(folder.c_str(), &status) == 0 && status.st_uid == ::geteuid() &&
         (status.st_gid == ::getegid() || ::group_member(status.st_gid) != 0);
}

void copy_access(const fs::path& from, const fs::path& to) {
  struct stat old {};
  struct stat now {};
  if (::lstat(from.c_str(), &old) != 0 || ::lstat(to.c_str(), &now) != 0 ||
      (old.st_mode & S_IFMT) != (now.st_mode & S_IFMT)) {
    return;
  }
  const bool same_group = (old.st_uid == now.st_uid && old.st_gid == now.st_gid) ||
                          ::chown(to.c_str(), old.st_uid, old.st_gid) == 0 ||
                          old.st_gid == now.st_gid ||
                          ::chown(to.c_str(), static_cast<uid_t>(-1), old.st_gid) == 0;
  const auto acls = read_acls(from);
  // We go on working in it.
  const mode_t needed = S_ISDIR(old.st_mode) ? S_IRWXU : S_IRUSR | S_IWUSR;
  mode_t mode = (old.st_mode & (S_ISDIR(old.st_mode) ? 07777 : 0777)) | needed;
  if (!same_group) {
    // Our group gets what everyone had, and everyone no more than the old group or an ACL allowed.
    const mode_t common = acls.empty() ? mode & (mode >> 3) & S_IRWXO : 0;
    mode = (mode & S_IRWXU) | common << 3 | common;
  }
  ::chmod(to.c_str(), mode);  // Where this fails, the file system has no modes to keep.
  if (!same_group) return;
  for (const auto& [name, value] : acls) {
    if (::setxattr(to.c_str(), name, value.data(), value.size(), 0) != 0) {
      fail_system("copy the ACL of", from);
    }
  }
  if ((old.st_mode & needed) != needed) ::chmod(to.c_str(), mode);
}

void drop_acls(const fs::path& folder) {
  for (const auto& [name, value] : read_acls(folder)) {
    if (name != kNfsAcl && ::removexattr(folder.c_str(), name) != 0) {
      fail_system("remove the ACL of", folder);
    }
  }
}

}  // namespace reloom
