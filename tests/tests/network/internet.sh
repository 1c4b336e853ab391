# shellcheck shell=sh
# Sets up a simulated internet in /run/internet. The suite runs this in private namespaces, with the
# Rust toolchain's directory as $1.

# All on loopback, with no route to anywhere else. Those in 11/8 and 2600::/12 count as public.
for address in 11.0.0.1/32 11.0.0.2/32 10.0.0.1/32 2600::1/128; do
    ip address add "$address" dev lo
done
# Packets for this address are routed to loopback and dropped.
ip route add 11.0.1.1/32 via 11.0.0.2 dev lo

# As on a host with systemd-resolved.
mkdir -p /run/systemd/resolve /run/internet
echo 'nameserver 127.0.0.53' >/run/systemd/resolve/stub-resolv.conf
ln -sf ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf
printf '127.0.0.1 localhost\n11.0.0.2 listed.test\n' >/etc/hosts

# Makes the toolchain accessible even if it is in a private home directory.
mount -t tmpfs -o mode=755 mnt /mnt
mkdir /mnt/rust
mount --bind "$1" /mnt/rust

# create_ca NAME HOSTS: creates a CA, and a server certificate that it signs.
create_ca() {
    new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    $new -subj "/CN=$1 CA" -keyout "$1-ca.key" -out "$1-ca.pem" -addext keyUsage=keyCertSign
    $new -subj "/CN=$1" -keyout "$1.key" -out "$1.pem" -CA "$1-ca.pem" -CAkey "$1-ca.key" \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=$2"
}

# The host trusts the first. Only the policy names the second.
cd /run/internet || exit
create_ca public 'DNS:files.test,DNS:other.test,DNS:impostor.test,DNS:builtin.test'
create_ca private 'DNS:api.test,DNS:localhost'
cp public-ca.pem /etc/ssl/certs/ca-certificates.crt

# One package called demo for each client.
mkdir -p demo-1.0.dist-info package demo-1.0.0/src
printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n' >demo-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >demo-1.0.dist-info/WHEEL
touch demo-1.0.dist-info/RECORD
echo 'print("from pip")' >demo.py
echo '{"name": "demo", "version": "1.0.0"}' >package/package.json
echo 'console.log("from npm")' >package/index.js
printf '[package]\nname = "demo"\nversion = "1.0.0"\n' >demo-1.0.0/Cargo.toml
echo '// from cargo' >demo-1.0.0/src/lib.rs
git init -q --initial-branch main source
git -C source -c user.name=test -c user.email=test@localhost commit -q --allow-empty -m 'from git'

for host in files.test api.test; do
    www=www/$host
    mkdir -p "$www/pip/demo" "$www/npm" "$www/cargo/de/mo"
    git clone -q --bare source "$www/repo.git"
    /usr/bin/python3 -m zipfile -c "$www/demo-1.0-py3-none-any.whl" demo.py demo-1.0.dist-info
    echo '<a href="/demo-1.0-py3-none-any.whl">demo</a>' >"$www/pip/demo/index.html"
    tar czf "$www/demo.tgz" package
    cat >"$www/npm/demo" <<END
{"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
{"name": "demo", "version": "1.0.0", "dist": {"tarball": "https://$host/demo.tgz"}}}}
END
    tar czf "$www/demo.crate" demo-1.0.0
    echo "{\"dl\": \"https://$host/{crate}.crate\", \"auth-required\": true}" >"$www/cargo/config.json"
    printf '{"name": "demo", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "%.64s"}\n' \
        "$(sha256sum "$www/demo.crate")" >"$www/cargo/de/mo/demo"
done
