#!/bin/sh
# The first process of the node's namespaces. When it ends, the kernel ends all the others.
# Arguments: the node's folder, and the address of the `kubernetes` Service.
set -eu
folder=$1 address=$2

# The programs write to fixed paths. These mounts keep all of that in memory, and hide the
# machine's own sockets and name servers.
if [ -e /etc/resolv.conf ]; then mount --bind "$folder/resolv.conf" /etc/resolv.conf; fi
for path in /run /var/lib /var/log /opt; do mount -t tmpfs -o mode=755 tmpfs "$path"; done
mount --make-rshared /

busybox hostname node
busybox ip link set lo up
busybox ip address add "$address/32" dev lo
# The only ways out of this network: to the test's own API server and, if a test provides one, to
# its PostgreSQL server. Both go through socket files.
socat "TCP-LISTEN:443,bind=$address,fork,nodelay,backlog=128" "UNIX-CONNECT:$folder/api.sock" &
socat "TCP-LISTEN:5432,bind=$address,fork,nodelay" "UNIX-CONNECT:$folder/database.sock" &

containerd --config "$folder/containerd.toml" &
until [ -S /run/containerd/containerd.sock ]; do
    kill -0 $!
    sleep 0.1
done
ctr --namespace k8s.io images import "$folder/image.tar"

kubelet --config "$folder/kubelet.yaml" --kubeconfig "$folder/kubeconfig" --node-ip "$address" &
wait $!
