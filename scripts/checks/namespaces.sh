# Sourced: makes two network namespaces, joined by a veth, until the shell exits. It needs root.
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
a=exarl-a-$$ b=exarl-b-$$ a_address=192.0.2.1 b_address=192.0.2.2
remote_shell=$(mktemp)
remove_namespaces() { ip netns del "$a"; ip netns del "$b"; rm "$remote_shell"; }
trap remove_namespaces EXIT

ip netns add "$a"
ip netns add "$b"
ip link add wire netns "$a" type veth peer name wire netns "$b"
for host in "$a $a_address" "$b $b_address"; do
  read -r name address <<<"$host"
  ip -n "$name" address add "$address/24" dev wire
  ip -n "$name" link set wire up
  ip -n "$name" link set lo up
done
sleep 3  # MPI cannot use the link until the kernel has marked it as running

cat >"$remote_shell" <<SHELL
#!/usr/bin/env bash
[[ \$1 == $a_address ]] && name=$a || name=$b
shift
exec ip netns exec "\$name" bash -c "\$*"
SHELL
chmod +x "$remote_shell"

# Usage: across HOSTS RANKS COMMAND..., with HOSTS as MPICH's -hosts takes them.
across() {
  timeout 900 ip netns exec "$a" "$repository/.venv/bin/mpiexec" -launcher rsh \
    -launcher-exec "$remote_shell" -hosts "$1" -localhost "$a_address" \
    -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES wire -n "${@:2}"
}
