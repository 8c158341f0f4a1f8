#!/bin/sh
# The sudo of a server's machines. It says why root is refused, and stands in for the real one if the image has none.
become=/usr/local/libexec/sandbox-setpriv

if [ -e $become ]; then
  $become --reuid 0 /bin/sh -c : 2>/dev/null
else
  ! grep -q '^NoNewPrivs:.1' /proc/self/status
fi || {
  echo "sudo: this sandbox may not become root, since root here would be the host's." \
    "The server's operator can turn it on with --allow root. gVisor also needs its flag --allow-suid." >&2
  exit 1
}
[ -x /usr/bin/sudo ] && exec /usr/bin/sudo "$@"
if [ ! -e $become ]; then
  echo "sudo: the image has neither sudo nor setpriv. Add one to it, or run the command as the user root." >&2
  exit 1
fi

user=root shell= login=
while getopts :u:EHSnkvis option; do
  case $option in
    u) user=$OPTARG ;;
    i) shell=yes login=-l ;;
    s) shell=yes ;;
    E | H | S | n | k | v) ;; # Variables are always kept, and no password is ever asked for.
    *)
      echo "sudo: this stand-in knows only -u, -i, -s, -E, -H, -S, -n, -k and -v. Install sudo for the rest." >&2
      exit 1
      ;;
  esac
done
shift $((OPTIND - 1))
if ! account=$(getent passwd "$user"); then
  echo "sudo: unknown user $user" >&2
  exit 1
fi
IFS=: read -r name _ uid gid _ home program <<END
$account
END
if [ -z "$shell" ]; then
  [ $# -gt 0 ] || exit 0
elif [ $# -gt 0 ]; then
  set -- "${program:-/bin/sh}" $login -c '"$@"' sudo "$@"
else
  set -- "${program:-/bin/sh}" $login
fi
exec $become --reuid "$uid" --regid "$gid" --init-groups \
  env HOME="$home" USER="$name" LOGNAME="$name" SUDO_USER="$(id -un)" "$@"
