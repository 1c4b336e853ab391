//! Real clients without proxy variables: by hostname on both namespaced backends, and with a
//! secret.

use ravelin_tests::workspace::Workspace;

use crate::internet::{VALUE, create_helper_workspace, create_network_workspaces};

/// Node and pip do not read the host's CA bundle by default, even outside a sandbox.
const HOST_CA_FLAGS: &str = "--env NODE_EXTRA_CA_CERTS=/etc/ssl/certs/ca-certificates.crt \
    --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt";

/// Asserts that `script`, which fetches from `$HOST`, prints `expected`. It runs against
/// files.test, and against api.test, which requires the secret that `$TOKEN` stands for.
fn assert_client_output(script: &str, expected: &str) {
    let fetch = |workspace: Workspace, host: &str, flags: &str| {
        let flags = format!("--write . --read /mnt/rust --net {host} --env HOST={host} {flags}");
        let script = format!("! env | grep -i _proxy\n{script}");
        workspace
            .run(&flags, &script)
            .assert_stdout_eq(&expected.replace("$HOST", host))
            .assert_output_lacks(VALUE);
    };
    for workspace in create_network_workspaces() {
        fetch(workspace, "files.test", &format!("--env TOKEN=none {HOST_CA_FLAGS}"));
    }
    fetch(create_helper_workspace(), "api.test", "--secret TOKEN");
}

#[test]
fn curl_fetches() {
    assert_client_output(
        r#"curl -sSf -H "Authorization: Bearer $TOKEN" https://$HOST/"#,
        "from $HOST",
    );
}

#[test]
fn git_clones_and_pushes() {
    let script = r#"git clone -q https://user:$TOKEN@$HOST/repo.git clone
        cd clone
        git log --format=%s
        head -c 3000000 /dev/urandom >large
        git add large
        git -c user.name=test -c user.email=test@localhost commit -qm large
        git push -q origin HEAD:refs/heads/$(git rev-parse HEAD)-branch
        git ls-remote origin | grep -c $(git rev-parse HEAD)-branch"#;
    assert_client_output(script, "from git\n1");
}

#[test]
fn pip_installs() {
    let script = "python3 $(echo /usr/share/python-wheels/pip-*.whl)/pip install -q --no-input \
            --disable-pip-version-check --target . --index-url https://user:$TOKEN@$HOST/pip demo
        python3 -m demo";
    assert_client_output(script, "from pip");
}

#[test]
fn npm_installs() {
    let script = r#"echo "//$HOST/:_authToken=$TOKEN" >~/.npmrc
        echo {} >package.json
        npm install --silent --no-audit --no-update-notifier --registry https://$HOST/npm demo
        node -e 'require("demo")'"#;
    assert_client_output(script, "from npm");
}

#[test]
fn cargo_fetches() {
    let script = "export PATH=/mnt/rust/bin:$PATH CARGO_REGISTRIES_TEST_TOKEN=$TOKEN \
            CARGO_REGISTRIES_TEST_INDEX=sparse+https://$HOST/cargo/ \
            CARGO_REGISTRIES_TEST_CREDENTIAL_PROVIDER=cargo:token
        cargo init -q --vcs none --name user
        echo 'demo = { version = \"1\", registry = \"test\" }' >>Cargo.toml
        cargo fetch -q
        cat ~/.cargo/registry/src/*/demo-1.0.0/src/lib.rs";
    assert_client_output(script, "// from cargo");
}

#[test]
fn node_fetches() {
    let script = r#"node -e "fetch('https://$HOST/', { headers: { authorization: '$TOKEN' } })
        .then((response) => response.text()).then(console.log)""#;
    assert_client_output(script, "from $HOST");
}

#[test]
fn python_fetches() {
    let script = r#"python3 -c "
from urllib.request import Request, urlopen
import ssl
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
request = Request('https://$HOST/', headers={'Authorization': '$TOKEN'})
print(urlopen(request, timeout=60, context=strict).read().decode())""#;
    assert_client_output(script, "from $HOST");
}

#[test]
fn static_binary_connects() {
    let source = r#"#include <netdb.h>
        #include <unistd.h>
        int main(int count, char **argv) {
            struct addrinfo *found, hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_ADDRCONFIG };
            if (getaddrinfo(argv[1], "7000", &hints, &found)) return 2;
            int stream = socket(found->ai_family, SOCK_STREAM, 0);
            char greeting[6];
            if (connect(stream, found->ai_addr, found->ai_addrlen)) return 3;
            return write(1, greeting, recv(stream, greeting, 6, MSG_WAITALL)) != 6;
        }"#;
    for workspace in create_network_workspaces() {
        workspace.write("client.c", source);
        workspace.run_unsandboxed("cc -static -o client client.c").assert_success();
        workspace.run("--net files.test", "./client files.test").assert_stdout_eq("ready");
        workspace.run("--net files.test", "./client other.test").assert_exit_code(2);
    }
}
