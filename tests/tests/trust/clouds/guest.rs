//! Runs documented commands on a simulated cloud. `sudo`, `systemctl` and the two programs are
//! shell scripts that lead to the development machine, and installed paths are mapped into it.
//! The VM rig tests the same units under systemd.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use ravelin_tests::http_server::HttpServer;
use ravelin_tests::{CALLER, get_source_root};
use rcgen::{CertificateParams, CertifiedIssuer, CustomExtension, KeyUsagePurpose};

use super::ca::{TpmKey, build_certificate_params, generate_p384_key};
use super::{Cloud, azure};
use crate::{build_policy_requiring, run_command};

/// The uid and gid that stand for `ravelin-chain`.
const CHAIN_USER: u32 = 65532;
pub const CACHE_PATH: &str = "chain-cache/chain.pem";

pub fn read_source_file(path: &str) -> String {
    fs::read_to_string(get_source_root().join(path)).unwrap()
}

/// Returns a policy that requires `platform`, and allows the agent's workspace.
pub fn build_policy(platform: &str) -> String {
    build_policy_requiring(1, &format!("platform = '{platform}'")) + "write = ['/']\n"
}

/// Creates the wrapper scripts, the agent's workspace and the directories of the chain service.
pub fn prepare_guest(cloud: &Cloud) {
    let directories =
        [("bin", 0), ("run", 0), ("home", CALLER), ("work", CALLER), ("chain-cache", CHAIN_USER)];
    for (name, owner) in directories {
        fs::create_dir_all(cloud.directory().join(name)).unwrap();
        chown(cloud.directory().join(name), Some(owner), Some(owner)).unwrap();
    }
    let systemctl = r#"case $* in
        'start ravelin-chain') exec chain-service ;;
        'try-reload-or-restart ravelin.service') kill -HUP "$(cat "$MACHINE/helper.pid")" ;;
        'enable --now --no-block agent.service') exec ravelin run -- id ;;
        *) echo "unexpected command: systemctl $*" >&2; exit 1 ;;
        esac"#;
    for (name, script) in [
        ("sudo", r#"exec "$@""#),
        ("ravelin", &format!(r#"exec {} "$RAVELIN" "$@""#, build_setpriv_prefix(CALLER))),
        ("ravelin-helper", r#"exec "$RAVELIN_HELPER" --dev "$MACHINE" "$@""#),
        ("systemctl", systemctl),
        ("chain-service", &translate_chain_service()),
    ] {
        let path = cloud.directory().join("bin").join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    }
}

fn build_setpriv_prefix(id: u32) -> String {
    format!("setpriv --reuid={id} --regid={id} --clear-groups")
}

/// Returns a shell script that runs the commands of `ravelin-chain.service` as systemd would.
fn translate_chain_service() -> String {
    let unit = map_paths(&read_source_file("systemd/ravelin-chain.service"))
        .replace("/usr/sbin/ravelin-helper", "ravelin-helper")
        .replace("/usr/bin/ravelin chain", "\"$RAVELIN\" chain --allow 127.0.0.1")
        .replace("-g ravelin-chain", &format!("-g {CHAIN_USER}"));
    let get_values =
        |key: &'static str| unit.lines().filter_map(move |line| line.strip_prefix(key));
    let translate_command = |command: &str| match command.strip_prefix('+') {
        Some(command) => command.to_owned(),
        None => format!("{} {command}", build_setpriv_prefix(CHAIN_USER)),
    };
    let [start_pre, start, stop_post] = ["ExecStartPre=", "ExecStart=", "ExecStopPost="]
        .map(|key| Vec::from_iter(get_values(key).map(translate_command)).join(" && "));
    let success_status = get_values("SuccessExitStatus=").next().unwrap();
    format!(
        "if {start_pre}; then {start}; export EXIT_STATUS=$?; fi
         {stop_post} && case $EXIT_STATUS in 0 | {success_status}) ;; *) exit 1 ;; esac"
    )
}

fn map_paths(script: &str) -> String {
    let mapped = script
        .replace("/var/lib/ravelin-chain", "$MACHINE/chain-cache")
        .replace("/var/lib/ravelin", "$MACHINE/state")
        .replace("/etc/ravelin", "$MACHINE/etc")
        .replace("/run/ravelin", "$MACHINE/run/ravelin");
    assert!(!mapped.contains(" /var/") && !mapped.contains(" /etc/"), "unmapped path: {mapped}");
    mapped
}

/// Runs `script` in the agent's workspace, and returns its stdout, or its stderr if it fails.
pub fn run_script(cloud: &Cloud, script: &str) -> Result<String, String> {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("umask 022\n{}", map_paths(script))]);
    command.current_dir(cloud.directory().join("work")).env_clear();
    command.env("PATH", format!("{}/bin:/usr/bin:/bin", cloud.directory().display()));
    command.env("HOME", cloud.directory().join("home")).env("MACHINE", cloud.directory());
    command.env("RAVELIN", cloud.program("ravelin")).env("RAVELIN_SOCKET", cloud.socket());
    command.env("RAVELIN_HELPER", cloud.program("ravelin-helper"));
    command.env("RAVELIN_TEST_ROOTS", String::from_utf8(cloud.read("tpm/test-roots")).unwrap());
    run_command(&mut command)
}

/// Adds an Authority Information Access extension that gives `url` for the issuer.
pub fn add_issuer_url(mut params: CertificateParams, url: &str) -> CertificateParams {
    let encode_der = |tag: u8, content: &[u8]| [&[tag, content.len() as u8], content].concat();
    let ca_issuers = encode_der(0x06, b"\x2b\x06\x01\x05\x05\x07\x30\x02");
    let entry = encode_der(0x30, &[ca_issuers, encode_der(0x86, url.as_bytes())].concat());
    let oid = [1, 3, 6, 1, 5, 5, 7, 1, 1];
    params
        .custom_extensions
        .push(CustomExtension::from_oid_content(&oid, encode_der(0x30, &entry)));
    params
}

/// Replaces the cloud's intermediate CA by one with the same name and another key. `server` then
/// serves it at `/ca`, and the root at `/root`.
pub fn rotate_issuer(cloud: &mut Cloud, server: &HttpServer) {
    let params = build_certificate_params("Test CA", KeyUsagePurpose::KeyCertSign);
    let params = add_issuer_url(params, &server.get_url("/root"));
    cloud.ca.intermediate =
        CertifiedIssuer::signed_by(params, generate_p384_key(), &cloud.ca.root).unwrap();
    server.set_response("/root", "200 OK", cloud.ca.root.der());
    server.set_response("/ca", "200 OK", cloud.ca.intermediate.der());
}

/// Gives the VM a certificate for `days` from a new issuer, which `server` serves.
pub fn reissue_azure_leaf(cloud: &mut Cloud, key: &TpmKey, server: &HttpServer, days: i64) {
    rotate_issuer(cloud, server);
    let params = azure::build_leaf_params("TrustedVM", days);
    let params = add_issuer_url(params, &server.get_url("/ca"));
    azure::install_leaf(cloud, &cloud.ca.issue(&params, key));
}

/// Asserts that the current decision certifies `platform`, and that the agent can run a command.
#[track_caller]
pub fn assert_certified_spawn(cloud: &Cloud, platform: &str) {
    let script = "ravelin run --via helper -- id -u; ravelin status";
    let output = run_script(cloud, script).unwrap();
    assert!(output.starts_with(&format!("{CALLER}\n")), "{output}");
    assert!(output.contains(&format!(" {platform}, certified\n")), "{output}");
}
