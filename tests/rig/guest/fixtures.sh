# shellcheck shell=bash
# Fixtures for the suites. The owner's key is a dummy that the host generated for this run.

export TPM2TOOLS_TCTI=device:/dev/tpmrm0
for program in sockets signals; do install /rig/$program.py /usr/local/bin/$program; done

install_package() {
    dpkg --install "${1:-/rig/in/ravelin.deb}" >/dev/null
}

# Prints policy requirements that only the VM's default boot meets.
print_boot_requirements() {
    echo 'secure_boot = true'
    sed -E 's/^BOOT_IMAGE=\S+ (.* systemd.unit=\S+).*/cmdline = ["\1"]/' /proc/cmdline
}

# Signs the next serial into file $1, with further requirements $2 and further allowances $3. It
# requires $platform, if that is set.
sign_policy() {
    echo >>/root/serials
    cat >/root/policy.toml <<END
name = "${policy_name:-rigs}"
serial = $(wc -l </root/serials)

[kind.rig]
callers = { uids = [1000] }

[kind.rig.requires]
platform = "${platform:-any}"
${2-}

[kind.rig.allows]
read = ["/"]
write = ["/"]
sockets = ["/srv/work"]
net = ["host", "*.test", "127.0.0.1"]
publish = [7001]
${3-}
END
    ravelin policy sign /root/policy.toml --key "${key:-/rig/in/owner.key}" --out "$1" >/dev/null
}

enroll_machine() {
    sign_policy /root/first-policy
    ravelin-helper enroll --policy /root/first-policy --kind rig >/dev/null
}

# Installs a newer policy, with additional requirements $1 and additional allowances $2.
update_policy() {
    sign_policy /etc/ravelin/policy "$@"
    systemctl restart ravelin
}

forbid_user_namespaces() {
    add_cleanup "sysctl -q user.max_user_namespaces=$(sysctl -n user.max_user_namespaces)"
    sysctl -q user.max_user_namespaces=0
}

# Creates inside/ and readable/, which tests grant, and outside/. The agent owns all three.
create_directories() {
    mkdir inside readable outside
    echo kept >readable/file
    echo dummy-secret | tee inside/.env >outside/file
    chown -R agent: .
}

# Starts an unsandboxed server, as the agent, on ./host.sock and the other addresses of sockets.py.
serve_host_sockets() {
    setpriv --reuid agent --regid agent --clear-groups sockets serve "$PWD/host.sock" &
    add_cleanup "kill $!; wait $!"
    wait_until test -S host.sock
}

# Makes the next boot a simulated Azure VM, whose server also hosts the package.
install_azure_simulation() {
    install /rig/simulate-azure /usr/local/bin
    install -D -m 644 /rig/in/ravelin.deb /srv/azure/www/ravelin.deb
    install -m 644 /dev/stdin /etc/systemd/system/simulate-azure.service <<END
[Unit]
Before=cloud-final.service
[Service]
Type=oneshot
ExecStart=/usr/local/bin/simulate-azure provision
[Install]
WantedBy=multi-user.target
END
    systemctl enable --quiet --no-reload simulate-azure
    # The VM has no NIC, so apt gets no archive and no proxy.
    : >/etc/apt/sources.list
    echo 'Acquire::http::Proxy::azure.test "DIRECT";' >/etc/apt/apt.conf.d/99azure
}

# Removes Ravelin, and configures the next boot as simulated Azure with the example as user data.
prepare_cloud_image() {
    local seed=/var/lib/cloud/seed/nocloud checksum
    checksum=$(sha256sum </rig/in/ravelin.deb | cut -d' ' -f1)
    platform=azure sign_policy /root/first-policy "$(print_boot_requirements)"
    install -D /dev/stdin $seed/meta-data <<<'instance-id: rig'
    sed -e "s|: SIGNED_POLICY|: $(base64 -w0 /root/first-policy)|; s|--kind KIND|--kind rig|" \
        -e "s|PACKAGE_URL|http://azure.test/ravelin.deb|; s|PACKAGE_SHA256|$checksum|" \
        /usr/share/doc/ravelin/examples/cloud-init.yaml >$seed/user-data
    # The other modules set up what this guest lacks, such as sshd, and take long under emulation.
    printf '%s\n' 'cloud_init_modules: [write-files]' 'cloud_config_modules: [runcmd]' \
        'cloud_final_modules: [scripts-user]' >/etc/cloud/cloud.cfg.d/91-modules.cfg
    install -d -o agent -g agent /srv/work
    install_azure_simulation
    install -m 644 /dev/stdin /etc/systemd/system/agent.service <<END
[Service]
Type=oneshot
RemainAfterExit=yes
User=agent
ExecStart=ravelin run --require-kind rig --write /srv/work -- sh -c 'id -u >/srv/work/first-run'
[Install]
WantedBy=multi-user.target
END
    dpkg --purge ravelin >/dev/null
    rm /etc/cloud/cloud-init.disabled
}
