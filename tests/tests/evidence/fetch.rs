//! `ravelin chain`, against a test server on the loopback interface.

use std::fs;
use std::path::Path;
use std::process::Output;
use std::time::{Duration, UNIX_EPOCH};

use ravelin_evidence::cert;
use ravelin_tests::http_server::HttpServer;
use rcgen::KeyUsagePurpose::KeyAgreement;

use crate::pki::{Ca, add_issuer_urls, build_ca_params, build_leaf_params, generate_p384_key};
use crate::{assert_exit, ravelin_command};

const ALLOW: &str = "--allow 127.0.0.1";

/// Runs `ravelin chain` on a leaf whose issuer URLs have `paths`. Also returns the certificates
/// that it wrote.
fn run_chain(
    server: &HttpServer,
    proxy: Option<&HttpServer>,
    issuer: &Ca,
    paths: &[&str],
    arguments: &str,
) -> (Output, Option<Vec<Vec<u8>>>) {
    let addresses: Vec<_> = paths.iter().map(|path| server.get_url(path)).collect();
    let params = add_issuer_urls(build_leaf_params("tpm", KeyAgreement), &addresses);
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("leaf"), issuer.issue(&params, &generate_p384_key())).unwrap();
    fs::write(directory.path().join("issuer"), &issuer.der).unwrap();
    let mut command = ravelin_command(directory.path());
    command.envs(proxy.map(|proxy| ("ALL_PROXY", proxy.get_url(""))));
    command.args(["chain", "leaf", "--out", "out"]).args(arguments.split_whitespace());
    let output = command.output().unwrap();
    (
        output,
        fs::read(directory.path().join("out")).ok().map(|file| cert::split_certificates(&file)),
    )
}

#[test]
fn missing_certificates_are_fetched_up_to_the_root() {
    let server = HttpServer::start();
    let root = Ca::root("root");
    let middle = root.create_intermediate(add_issuer_urls(
        build_ca_params("middle"),
        &[server.get_url("/the root")],
    ));
    let text = pem::encode(&pem::Pem::new("CERTIFICATE", &root.der[..]));
    server.set_response("/the%20root", "200 OK", text.as_bytes());
    server.set_response("/mid", "200 OK", &middle.der);
    let expected_chain = Some(vec![middle.der.clone(), root.der.clone()]);

    let (output, written) = run_chain(&server, None, &middle, &["/gone", "/mid"], ALLOW);
    assert_exit(&output, 0, &hex::encode(root.fingerprint()));
    assert_eq!((&written, server.get_request_count()), (&expected_chain, 3));
    let (_, written) =
        run_chain(&server, None, &middle, &["/mid"], &format!("{ALLOW} --chain issuer"));
    assert_eq!((&written, server.get_request_count()), (&expected_chain, 4));
}

#[test]
fn certificate_that_is_not_the_issuer_is_not_written() {
    let server = HttpServer::start();
    let root = Ca::root("root");
    server.set_response("/impostor", "200 OK", &Ca::root("root").der);
    server.set_response("/huge", "200 OK", &[&root.der[..], &[0; 300_000]].concat());
    for (paths, message) in [
        (&["/impostor"][..], "not the certificate that signed"),
        (&["/huge"], "limit"),
        (&["/gone"], "404"),
        (&[], "give it with --chain"),
    ] {
        let (output, written) = run_chain(&server, None, &root, paths, ALLOW);
        assert_exit(&output, 1, message);
        assert_eq!(written, None);
    }
}

#[test]
fn certificate_cannot_send_the_command_to_a_private_address() {
    let server = HttpServer::start();
    let root = Ca::root("root");
    server.set_response("/root", "200 OK", &root.der);
    assert_exit(
        &run_chain(&server, None, &root, &["/root"], "").0,
        1,
        "127.0.0.1 is not a public address",
    );
    assert_eq!(server.get_request_count(), 0);

    let redirect = format!("302 Found\r\nLocation: http://localhost:{}/root", server.port);
    server.set_response("/moved", &redirect, b"");
    assert_exit(
        &run_chain(&server, None, &root, &["/moved"], ALLOW).0,
        1,
        "localhost is not a public address",
    );
    assert_eq!(server.get_request_count(), 1);
    assert_exit(&run_chain(&server, None, &root, &["/root"], ALLOW).0, 0, "\"root\"");
}

#[test]
fn proxy_does_not_allow_a_private_address() {
    let proxy = HttpServer::start();
    let root = Ca::root("root");
    let server = HttpServer::start();
    proxy.set_response(&server.get_url("/root"), "200 OK", &root.der);
    assert_exit(
        &run_chain(&server, Some(&proxy), &root, &["/root"], "").0,
        1,
        "127.0.0.1 is not a public address",
    );
    assert_eq!(proxy.get_request_count(), 0);
    assert_exit(&run_chain(&server, Some(&proxy), &root, &["/root"], ALLOW).0, 0, "\"root\"");
    assert_eq!((proxy.get_request_count(), server.get_request_count()), (1, 0));
}

#[test]
#[cfg(debug_assertions)]
fn chain_ends_at_a_built_in_root_and_writes_nothing_past_it() {
    let server = HttpServer::start();
    let cross_signer = Ca::root("top");
    let root = cross_signer
        .create_intermediate(add_issuer_urls(build_ca_params("root"), &[server.get_url("/top")]));
    let directory = tempfile::tempdir().unwrap();
    fs::write(
        directory.path().join("both"),
        [root.issue_endorsement_certificate(), root.der.clone()].concat(),
    )
    .unwrap();
    let mut command = ravelin_command(directory.path());
    command.env("RAVELIN_TEST_ROOTS", format!("hardware {}", hex::encode(root.fingerprint())));
    let output = command.args(["chain", "both", "--out", "out", "--allow", "127.0.0.1"]).output();
    assert_exit(&output.unwrap(), 0, "a built-in root for hardware");
    assert_eq!(cert::split_certificates(&crate::read(directory.path(), "out")), [root.der]);
    assert_eq!(server.get_request_count(), 0);
}

/// Runs `chain --update` in `directory` on `certificates`, and returns the cache's certificates.
fn run_update(directory: &Path, certificates: &[&[u8]]) -> (Output, Vec<Vec<u8>>) {
    fs::write(directory.join("input"), certificates.concat()).unwrap();
    let mut command = ravelin_command(directory);
    command.args(["chain", "input", "--update", "--out", "cache"]).args(ALLOW.split(' '));
    let output = command.output().unwrap();
    (output, cert::split_certificates(&fs::read(directory.join("cache")).unwrap_or_default()))
}

/// Returns a certificate from `issuer` that gives `/ca` on `server` as the issuer's address.
fn issue_leaf(server: &HttpServer, issuer: &Ca) -> Vec<u8> {
    issuer.issue(
        &add_issuer_urls(build_leaf_params("tpm", KeyAgreement), &[server.get_url("/ca")]),
        &generate_p384_key(),
    )
}

#[test]
fn update_rebuilds_a_corrupt_cache_and_fetches_nothing_while_it_is_current() {
    let server = HttpServer::start();
    let root = Ca::root("root");
    let directory = tempfile::tempdir().unwrap();
    let intermediate = root.create_intermediate(build_ca_params("intermediate"));
    let leaf = issue_leaf(&server, &intermediate);
    server.set_response("/ca", "200 OK", &intermediate.der);
    fs::write(directory.path().join("cache"), "-----BEGIN CERTIFICATE-----\n!").unwrap();

    let (output, cache) = run_update(directory.path(), &[&leaf, &root.der]);
    assert_exit(&output, 3, "intermediate");
    assert_eq!(cache, [leaf.clone(), intermediate.der, root.der]);
    let (output, second_cache) = run_update(directory.path(), &[&leaf]);
    assert_eq!(
        (output.status.code(), second_cache, server.get_request_count()),
        (Some(0), cache, 1)
    );
}

#[test]
fn update_keeps_the_cache_if_the_fetch_fails_or_ends_at_an_unknown_root() {
    let server = HttpServer::start();
    let root = Ca::root("root");
    let other_root = Ca::root("other root");
    let directory = tempfile::tempdir().unwrap();
    let (_, expected_cache) =
        run_update(directory.path(), &[&root.issue_endorsement_certificate(), &root.der]);
    assert_eq!(expected_cache.len(), 2);

    let leaf = issue_leaf(&server, &other_root);
    for expected_message in ["404", "neither built in nor given locally"] {
        let (output, cache) = run_update(directory.path(), &[&leaf]);
        assert_exit(&output, 1, expected_message);
        assert_eq!(cache, expected_cache);
        server.set_response("/ca", "200 OK", &other_root.der);
    }
}

#[test]
fn local_ca_that_expires_soon_is_replaced_by_its_reissue() {
    let server = HttpServer::start();
    let root = Ca::root("root");
    let key = generate_p384_key();
    let mut parameters = build_ca_params("intermediate");
    let reissue = root.issue(&parameters, &key);
    let expiry = UNIX_EPOCH.elapsed().unwrap() + Duration::from_secs(10 * 86_400);
    parameters.not_after = rcgen::date_time_ymd(1970, 1, 1) + expiry;
    let expiring = root.issue(&parameters, &key);
    let leaf = add_issuer_urls(build_leaf_params("tpm", KeyAgreement), &[server.get_url("/ca")]);
    let leaf = leaf.signed_by(&generate_p384_key(), &rcgen::Issuer::new(parameters, key)).unwrap();
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("input"), [leaf.der(), &expiring[..], &root.der].concat())
        .unwrap();

    // The server has no certificate at first, and the local one is still valid.
    for expected_ca in [&expiring, &reissue] {
        let mut command = ravelin_command(directory.path());
        command.args(["chain", "input", "--out", "out"]).args(ALLOW.split(' '));
        assert_exit(&command.output().unwrap(), 0, "root");
        assert_eq!(
            cert::split_certificates(&crate::read(directory.path(), "out"))[0],
            *expected_ca
        );
        server.set_response("/ca", "200 OK", &reissue);
    }
}
