//! The commands of `docs/clouds/*.md` and of the cloud-init example, taken from those files and run
//! on each cloud's simulation.

use ravelin_tests::CALLER;
use ravelin_tests::http_server::HttpServer;
use rcgen::KeyUsagePurpose;

use super::ca::{TpmKey, build_certificate_params};
use super::guest::{
    CACHE_PATH, add_issuer_url, assert_certified_spawn, build_policy, prepare_guest,
    read_source_file, reissue_azure_leaf, rotate_issuer, run_script,
};
use super::{Cloud, aws, azure, gce};

/// Runs the page's code block that ends in `ravelin run`. The other blocks call a cloud's API.
fn run_page_commands(cloud: &Cloud, platform: &str) {
    let page = read_source_file(&format!("docs/clouds/{platform}.md"));
    let mut blocks = page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let commands = blocks.find(|block| block.ends_with("\nravelin run -- id\n")).unwrap();
    prepare_guest(cloud);
    assert_ends_in_spawn(cloud, platform, commands);
    let policy = String::from_utf8(cloud.read("work/policy.toml")).unwrap();
    assert!(policy.contains(&format!("\nplatform = \"{platform}\"\n")), "{policy}");
}

/// Runs the example's commands from the enrollment on. The earlier ones install the package.
fn run_cloud_init_commands(cloud: &Cloud, platform: &str) {
    let example = read_source_file("packaging/examples/cloud-init.yaml");
    let (_, commands) = example.split_once("\n  - |\n").unwrap();
    // A failure is final here, so the delay between attempts would only slow the test down.
    let commands = commands.replace("\n  - ", "\n").replace("KIND", "dev").replace("sleep 10", ":");
    prepare_guest(cloud);
    cloud.write("run/ravelin-first-policy", cloud.sign(&build_policy(platform)));
    assert_ends_in_spawn(cloud, platform, &commands);
}

fn assert_ends_in_spawn(cloud: &Cloud, platform: &str, commands: &str) {
    // A new machine has no policy, and its helper rejects.
    std::fs::remove_file(cloud.policy_path()).unwrap();
    cloud.restart();
    let output = run_script(cloud, commands).unwrap();
    assert!(output.lines().last().unwrap().starts_with(&format!("uid={CALLER}")), "{output}");
    assert_certified_spawn(cloud, platform);
}

fn assert_survives_restarts(cloud: &Cloud, platform: &str) {
    cloud.reboot();
    assert_certified_spawn(cloud, platform);
    for _ in 0..5 {
        cloud.stop_uncleanly();
        assert_certified_spawn(cloud, platform);
    }
}

/// The TPM has a certificate from a new issuer. Checks a boot before and after the timer has run.
fn assert_follows_new_issuer(cloud: &Cloud, platform: &str) {
    cloud.reboot();
    assert_certified_spawn(cloud, platform);
    run_script(cloud, "systemctl start ravelin-chain").unwrap();
    let cache = ravelin_evidence::cert::split_certificates(&cloud.read(CACHE_PATH));
    assert_eq!(cache[1], cloud.ca.intermediate.der().to_vec());
    cloud.reboot();
    assert_certified_spawn(cloud, platform);
}

fn reissue_gce_leaf(cloud: &mut Cloud, key: &TpmKey, server: &HttpServer) {
    rotate_issuer(cloud, server);
    let params = add_issuer_url(gce::build_leaf_params(), &server.get_url("/ca"));
    cloud.provision(gce::ECC.0, &cloud.ca.issue(&params, key));
}

#[test]
fn gce_page_ends_in_a_spawn_that_survives_restarts_and_an_issuer_change() {
    let (mut cloud, key) = gce::create_instance(gce::ECC);
    let server = HttpServer::start();
    // Google's key is not exempt from lockout. GCE's threshold is unknown: this assumes 32 failures,
    // where swtpm's default of 3 would cause a lockout.
    cloud.run_tpm2("dictionarylockout --setup-parameters -n 32 -t 7200 -l 86400");
    reissue_gce_leaf(&mut cloud, &key, &server);
    run_page_commands(&cloud, "gce");
    assert_survives_restarts(&cloud, "gce");
    reissue_gce_leaf(&mut cloud, &key, &server);
    assert_follows_new_issuer(&cloud, "gce");
}

#[test]
fn azure_page_ends_in_a_spawn_that_survives_restarts_and_an_issuer_change() {
    let (mut cloud, key) = azure::create_vm();
    let server = HttpServer::start();
    // As under "CA - 03": the CA gives the root's address, but the leaf gives none.
    rotate_issuer(&mut cloud, &server);
    azure::certify(&cloud, &key, "TrustedVM", 100);
    std::fs::create_dir(cloud.directory().join("work")).unwrap();
    cloud.write("work/ca-03.pem", cloud.ca.intermediate.pem());
    run_page_commands(&cloud, "azure");
    assert_survives_restarts(&cloud, "azure");
    reissue_azure_leaf(&mut cloud, &key, &server, 365);
    assert_follows_new_issuer(&cloud, "azure");
}

#[test]
fn aws_page_ends_in_a_spawn_that_survives_restarts_and_an_issuer_change() {
    let mut cloud = Cloud::new("aws");
    let instance = aws::emulate_instance(&cloud);
    run_page_commands(&cloud, "aws");
    assert_survives_restarts(&cloud, "aws");
    drop(instance);
    rotate_issuer(&mut cloud, &HttpServer::start());
    let _instance = aws::emulate_instance(&cloud);
    cloud.reboot();
    assert_certified_spawn(&cloud, "aws");
}

#[test]
fn hardware_page_ends_in_a_spawn_that_survives_restarts() {
    let mut cloud = Cloud::new("hardware");
    let server = HttpServer::start();
    rotate_issuer(&mut cloud, &server);
    let key = cloud.create_key("createek -G ecc");
    let params = build_certificate_params("Test TPM", KeyUsagePurpose::KeyAgreement);
    let params = add_issuer_url(params, &server.get_url("/ca"));
    cloud.provision(0x01c0_000a, &cloud.ca.issue(&params, &key));
    run_page_commands(&cloud, "hardware");
    assert_survives_restarts(&cloud, "hardware");
}

#[test]
fn cloud_init_example_enrolls_a_certified_vm_on_each_cloud() {
    let server = HttpServer::start();
    let (mut cloud, key) = gce::create_instance(gce::ECC);
    reissue_gce_leaf(&mut cloud, &key, &server);
    run_cloud_init_commands(&cloud, "gce");

    let (mut cloud, key) = azure::create_vm();
    reissue_azure_leaf(&mut cloud, &key, &server, 365);
    run_cloud_init_commands(&cloud, "azure");

    let cloud = Cloud::new("aws");
    let _instance = aws::emulate_instance(&cloud);
    run_cloud_init_commands(&cloud, "aws");
}
