#!/bin/bash
# A second node for the lab, in a QEMU guest: Debian's kernel, systemd, cgroup v2, AppArmor, two NUMA
# nodes with SMT, and PCI devices on each. It needs root. See README.md.
set -euo pipefail

usage() {
  cat >&2 <<END
usage: vm.sh VERB [ARGS]
  install          build the guest's disk
  up [QEMU ARGS]   after 'lab.sh up': boot a fresh copy, and wait until the node 'vm' is Ready
  exec CMD...      run CMD in the guest as root, passing on standard input and the exit status
  monitor CMD      give QEMU's monitor one command, such as 'device_add bochs-display,bus=node0-1'
  reboot           restart the guest, keeping its disk, and wait until the node is Ready
  down             end the guest and drop its disk; its console stays in CACHE/vm/console.log
VM_ACCEL=tcg,thread=single (or kvm)   VM_CORES=2 (a socket)   VM_APPEND=kernel arguments   VM_TIMEOUT=900 (a step)
END
  exit 2
}
die() { echo "vm: $*" >&2; exit 1; }

[ $# -ge 1 ] || usage
LAB=$(dirname "$(realpath "$0")")/lab.sh
CACHE=$("$LAB" cache)
VM=$CACHE/vm RUN=$CACHE/vm/run
API_IP=192.0.2.1 NODE_IP=192.0.2.2 NET=203.0.113  # documentation ranges, inside the lab's network
PACKAGES=linux-image-amd64,systemd-sysv,udev,dbus,kmod,apparmor,openssh-server,iproute2,procps
PACKAGES+=,containerd,runc,containernetworking-plugins,python3,numactl,pciutils

# ------------------------------------------------------------------------------- install

install() {
  local tool mirror root=$VM/root
  for tool in qemu-system-x86_64 qemu-img mmdebstrap mkfs.ext4 ssh socat; do
    command -v $tool >/dev/null ||
      die "needs Debian's qemu-system-x86 qemu-utils mmdebstrap e2fsprogs openssh-client socat"
  done
  "$LAB" install
  [ ! -e "$VM/.done" ] || return 0
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)
  rm -rf --one-file-system "$VM"
  mkdir -m 700 "$VM"
  unshare -m mmdebstrap --quiet --variant=minbase --include="$PACKAGES" \
    --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' trixie "$root" \
    "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main"
  ssh-keygen -q -t ed25519 -N '' -C '' -f "$VM/key"
  configure "$root"
  cp "$root"/boot/vmlinuz-* "$VM/kernel"
  cp "$root"/boot/initrd.img-* "$VM/initrd"
  mkfs.ext4 -q -d "$root" "$VM/base.img" 12G >/dev/null
  rm -rf --one-file-system "$root"
  touch "$VM/.done"
}

configure() (
  cd "$1"
  put() { mkdir -p "$(dirname "$1")"; cat >"$1"; }
  cp "$CACHE/conda/bin/kubelet" usr/local/bin/
  put root/.ssh/authorized_keys <"$VM/key.pub"
  put etc/ssh/sshd_config.d/fast.conf <<<$'UsePAM no\nKexAlgorithms curve25519-sha256'
  echo vm >etc/hostname
  echo '127.0.0.1 localhost vm' >etc/hosts
  : >etc/resolv.conf
  rm -f etc/apt/sources.list etc/systemd/system/timers.target.wants/*
  # Pods take addresses from QEMU's own subnet, so they reach the API server without NAT.
  put etc/systemd/system/network.service <<END
[Unit]
Before=ssh.service kubelet.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -ec 'until ip link set eth0 up; do sleep 1; done; sysctl net.ipv4.conf.eth0.proxy_arp=1; \\
  ip address add $NET.15/24 dev eth0; ip route add default via $NET.2; ip address add $NODE_IP/32 dev lo'
END
  put etc/systemd/system.conf.d/slow.conf <<<$'[Manager]\nDefaultTimeoutStartSec=infinity'
  put etc/cni/net.d/lab.conflist <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp", "ipam":
  {"type": "host-local", "dataDir": "/run/cni", "subnet": "$NET.128/25", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  put etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.nri.v1.nri"]
  disable = false
  plugin_request_timeout = "20s"  # emulation is about ten times slower
  plugin_registration_timeout = "50s"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "lab.invalid/busybox:1"
  enable_cdi = true
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = { SystemdCgroup = true }
END
  put var/lib/kubelet/config.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: systemd
port: 10251  # the lab's own kubelet has the usual one
makeIPTablesUtilChains: false
resolvConf: ""
imageGCHighThresholdPercent: 100  # no image can be pulled again
END
  put etc/systemd/system/kubelet.service <<END
[Unit]
After=containerd.service
ConditionPathExists=/etc/kubeconfig
[Service]
ExecStart=kubelet --config /var/lib/kubelet/config.yaml --kubeconfig /etc/kubeconfig --node-ip $NODE_IP \\
  --housekeeping-interval 60s
Restart=always
RestartSec=3
END
  ln -sf ../network.service ../kubelet.service etc/systemd/system/multi-user.target.wants/
  # Debian's hundred profiles take minutes to compile. containerd loads the one for containers itself.
  ln -sf /dev/null etc/systemd/system/apparmor.service
)

# --------------------------------------------------------------------------------- running

# Print QEMU's PID; fail if it is gone (or the number was reused).
qemu_pid() {
  local pid
  pid=$(cat "$RUN/pid" 2>/dev/null) && grep -qzxF "$RUN/pid" "/proc/$pid/cmdline" 2>/dev/null && echo "$pid"
}
kubectl() { "$LAB" exec kubectl "$@"; }

enter() {
  local pid
  pid=$(qemu_pid) || die "not up"
  nsenter -t "$pid" -n ssh -F none -i "$VM/key" -o BatchMode=yes -o LogLevel=error -o ConnectTimeout=30 -o ServerAliveInterval=40 \
    -o ControlMaster=auto -o "ControlPath=$RUN/ssh" -o ControlPersist=600 \
    -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null root@$NODE_IP "${*@Q}"
}

await() {
  local what=$1 deadline=$((SECONDS + ${VM_TIMEOUT:-900}))
  shift
  until ("$@") </dev/null &>/dev/null; do
    qemu_pid >/dev/null || die "QEMU ended; see $VM/console.log"
    ! grep -q 'Kernel panic' "$VM/console.log" || die "the guest's kernel panicked; see $VM/console.log"
    [ $SECONDS -lt $deadline ] || die "timed out waiting for $what; see $VM/console.log"
    sleep 2
  done
  echo "vm: $what: $SECONDS s" >&2
}
boot_id() { enter cat /proc/sys/kernel/random/boot_id; }
node_ready() {  # in this boot, and with no taints
  [ "$(kubectl get node vm -o 'jsonpath={.status.nodeInfo.bootID}{.spec.taints}')" = "$1" ]
}

up() {
  [ -e "$VM/.done" ] || die "run 'install' first"
  ! qemu_pid >/dev/null || die "already up"
  # With a thread for each CPU, QEMU 7.2 can run stale code while the kernel patches itself.
  local accel=${VM_ACCEL:-tcg,thread=single} cpu=Nehalem n slot machine=()
  if [ "$accel" = kvm ]; then cpu=host,topoext=on; fi
  for n in 0 1; do  # each socket: memory, a PCI root with four ports, and a GPU in the first
    machine+=(-object "memory-backend-ram,id=mem$n,size=2G" -numa "node,nodeid=$n,memdev=mem$n"
      -numa "cpu,node-id=$n,socket-id=$n" -device "pxb-pcie,id=root$n,bus=pcie.0,bus_nr=$((64 << n)),numa_node=$n")
    for slot in 0 1 2 3; do
      machine+=(-device "pcie-root-port,id=node$n-$slot,bus=root$n,chassis=$((n + 1)),slot=$slot,pref64-reserve=32M")
    done
    machine+=(-device "virtio-gpu-pci,bus=node$n-0")
  done
  "$LAB" exec ip route replace local $NODE_IP dev lo src $API_IP  # as a source, the guest would drop it
  down
  mkdir "$RUN"
  qemu-img create -q -f qcow2 -b "$VM/base.img" -F raw "$RUN/disk"
  trap down EXIT  # leave nothing behind if start-up fails
  # QEMU joins the lab's network, which leads nowhere else.
  nsenter -t "$(<"$CACHE/state/init.pid")" -n qemu-system-x86_64 -accel "$accel" -cpu $cpu \
    -M q35 -nodefaults -display none -m 4G -smp "sockets=2,cores=${VM_CORES:-2},threads=2" \
    -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off -kernel "$VM/kernel" -initrd "$VM/initrd" \
    -append "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off nowatchdog cryptomgr.notests ${VM_APPEND:-}" \
    -drive "id=disk,file=$RUN/disk,if=none,cache=unsafe" \
    "${machine[@]}" -device virtio-blk-pci,drive=disk,bus=node1-2 -device virtio-net-pci,netdev=net,bus=node1-1,romfile= \
    -netdev "user,id=net,ipv6=off,net=$NET.0/24,hostfwd=tcp:$NODE_IP:22-:22,hostfwd=tcp:$NODE_IP:10251-:10251" \
    -serial "file:$VM/console.log" -monitor "unix:$RUN/monitor,server,nowait" -pidfile "$RUN/pid" -daemonize "$@"
  await ssh boot_id
  kubectl config view --flatten | sed "s|//127.0.0.1|//$API_IP|" | enter sh -c 'cat >/etc/kubeconfig'
  await containerd enter ctr version
  enter ctr -n k8s.io images import - <"$CACHE/debian-trixie/image.tar" >/dev/null
  enter systemctl start kubelet
  await "the node" node_ready "$(boot_id)"
  trap - EXIT
}

reboot() {
  local old
  old=$(boot_id)
  enter systemctl reboot || :
  await ssh enter grep -v "$old" /proc/sys/kernel/random/boot_id
  await "the node" node_ready "$(boot_id)"
}

down() {
  local pid
  if pid=$(qemu_pid); then
    kill -KILL "$pid"
    while qemu_pid >/dev/null; do sleep 0.1; done
    kubectl delete node vm &>/dev/null || :
  fi
  rm -rf --one-file-system "$RUN"
}

verb=$1
shift
case $verb in
  install | up | reboot | down) "$verb" "$@" ;;
  exec) [ $# -gt 0 ] || usage; enter "$@" ;;
  monitor) [ $# -gt 0 ] || usage; echo "$*" | socat -t 2 - "unix:$RUN/monitor" | tr -d '\r' | sed '1,2d; /^(qemu)/d' ;;
  *) usage ;;
esac
