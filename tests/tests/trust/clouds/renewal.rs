//! The chain cache, and the commands of `ravelin-chain.service`, on a simulated Azure VM.

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;

use ravelin_proto::frame;
use ravelin_proto::message::ClientMessage;
use ravelin_tests::http_server::HttpServer;
use ravelin_tests::{CALLER, run_as_user, wait_until};

use super::ca::TpmKey;
use super::guest::{
    CACHE_PATH, assert_certified_spawn, build_policy, prepare_guest, reissue_azure_leaf, run_script,
};
use super::{Cloud, azure};
use crate::{assert_error_contains, assert_untrusted, enroll, reload_and_query, run_shell};

const UPDATE_COMMAND: &str = "systemctl start ravelin-chain";

/// An unenrolled VM with no chain, whose certificate expires in 20 days.
fn create_vm() -> (Cloud, TpmKey, HttpServer) {
    let (mut cloud, key) = azure::create_vm();
    let server = HttpServer::start();
    reissue_azure_leaf(&mut cloud, &key, &server, 20);
    prepare_guest(&cloud);
    (cloud, key, server)
}

fn create_enrolled_vm() -> (Cloud, TpmKey, HttpServer) {
    let (cloud, key, server) = create_vm();
    run_script(&cloud, UPDATE_COMMAND).unwrap();
    enroll(&cloud, &build_policy("azure"), "").unwrap();
    cloud.assert_certified("azure");
    (cloud, key, server)
}

fn get_status(cloud: &Cloud) -> serde_json::Value {
    serde_json::from_str(&run_script(cloud, "ravelin status --json").unwrap()).unwrap()
}

#[test]
fn issuer_change_terminates_no_sandbox_and_the_update_clears_the_warning() {
    let (mut cloud, key, server) = create_enrolled_vm();
    run_script(&cloud, "cd /usr; ravelin start session --read /usr").unwrap();
    let old_cache = cloud.read(CACHE_PATH);
    reissue_azure_leaf(&mut cloud, &key, &server, 365);

    server.set_response("/ca", "503 Unavailable", b"");
    assert_error_contains(run_script(&cloud, UPDATE_COMMAND), "503");
    assert_eq!(cloud.read(CACHE_PATH), old_cache);
    cloud.assert_certified("azure");
    assert_eq!(cloud.verify("2ede2d53").unwrap()["proof"], "certified");
    assert_eq!(get_status(&cloud)["warnings"].as_array().unwrap().len(), 1);

    server.set_response("/ca", "200 OK", cloud.ca.intermediate.der());
    run_script(&cloud, UPDATE_COMMAND).unwrap();
    let status = get_status(&cloud);
    assert_eq!(status["warnings"], serde_json::json!([]));
    assert_eq!(run_script(&cloud, "cd /usr; ravelin exec session -- echo ran").unwrap(), "ran\n");

    let request_count = server.get_request_count();
    run_script(&cloud, UPDATE_COMMAND).unwrap();
    assert_eq!(server.get_request_count(), request_count);
    assert_eq!(get_status(&cloud)["counters"]["decisions"], status["counters"]["decisions"]);
}

#[test]
fn renewal_does_not_terminate_a_sandbox_that_is_starting() {
    let (mut cloud, key, server) = create_enrolled_vm();
    // The sandbox waits for the request, which this client does not send.
    let socket_path = cloud.socket();
    let mut socket = run_as_user(CALLER, || UnixStream::connect(socket_path).unwrap());
    frame::send(&socket, &ClientMessage::Spawn, &[]).unwrap();
    wait_until("the sandbox is in use", || get_status(&cloud)["counters"]["sandboxes"] == 1);
    reissue_azure_leaf(&mut cloud, &key, &server, 365);
    run_script(&cloud, UPDATE_COMMAND).unwrap();
    assert_certified_spawn(&cloud, "azure");
    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn expired_cached_certificate_is_rejected_until_the_next_update() {
    let (mut cloud, key, server) = create_enrolled_vm();
    let expired_leaf = cloud.ca.issue(&azure::build_leaf_params("TrustedVM", -1), &key);
    let authorities = [&cloud.ca.intermediate.der()[..], cloud.ca.root.der()].concat();
    cloud.write(CACHE_PATH, [expired_leaf, authorities].concat());
    reissue_azure_leaf(&mut cloud, &key, &server, 365);
    cloud.reboot();
    assert_untrusted(&cloud, "Test CA");
    run_script(&cloud, UPDATE_COMMAND).unwrap();
    assert_certified_spawn(&cloud, "azure");
}

#[test]
fn kernel_parameter_enrolls_once_the_first_chain_is_fetched() {
    let (cloud, _, _server) = create_vm();
    let owner = hex::encode(
        ravelin_evidence::policy::verify(&cloud.read("etc/policy"), None).unwrap().owner(),
    );
    cloud.install(&build_policy("azure"));
    cloud.write("tpm/cmdline", format!("ro ravelin.enroll={owner},acme,dev,1"));
    cloud.reboot();
    assert_untrusted(&cloud, "Test CA");
    run_script(&cloud, UPDATE_COMMAND).unwrap();
    assert_certified_spawn(&cloud, "azure");
}

#[test]
fn cache_is_untrusted_and_cannot_break_the_enrolled_chain() {
    let (mut cloud, key, server) = create_enrolled_vm();
    let cache = ravelin_evidence::cert::split_certificates(&cloud.read(CACHE_PATH));
    let other_leaf =
        cloud.ca.issue(&azure::build_leaf_params("TrustedVM", 20), &super::ca::generate_p384_key());
    let forged_leaf = super::ca::Ca::new().issue(&azure::build_leaf_params("TrustedVM", 20), &key);
    reissue_azure_leaf(&mut cloud, &key, &server, 365);
    for leaf in [other_leaf, forged_leaf] {
        cloud.write(CACHE_PATH, [leaf, cache[1..].concat()].concat());
        assert_untrusted(&cloud, "Test CA");
    }

    cloud.write("ca.pem", cloud.ca.intermediate.pem());
    enroll(&cloud, &build_policy("azure"), "--chain root.der --chain ca.pem").unwrap();
    let expected_trust = cloud.assert_certified("azure");
    for command in ["head -c 999 /dev/urandom >", "truncate -s 2M", "mkfifo", "mkdir"] {
        run_shell(&cloud, &format!("rm -r {CACHE_PATH}; {command} {CACHE_PATH}"));
        assert_eq!(reload_and_query(&cloud).unwrap(), expected_trust, "{command}");
    }
}

#[test]
fn update_succeeds_on_a_tpm_without_a_certificate() {
    let cloud = Cloud::new("gce");
    prepare_guest(&cloud);
    run_script(&cloud, UPDATE_COMMAND).unwrap();
    assert_eq!(run_shell(&cloud, "ls chain-cache run"), "chain-cache:\n\nrun:\n");
}
