//! Which PCRs `ravelin policy init --exact` requires.

use std::fs;

use ravelin_evidence::log::EventLog;
use ravelin_evidence::{Bank, Evidence};
use ravelin_tests::machine::{Machine, run_checked};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};
use rcgen::{CertificateParams, KeyPair, KeyUsagePurpose};

fn collect_evidence(machine: &Machine) -> Evidence {
    Evidence::decode(&run_checked(machine.helper_command().arg("survey"))).unwrap()
}

fn get_required_pcrs(evidence: &Evidence) -> Vec<u8> {
    let workspace = Workspace::new(Backend::Userns);
    fs::write(workspace.path("survey"), evidence.encode()).unwrap();
    let draft =
        CommandOutput::capture(&mut workspace.ravelin_command("policy init --exact --from survey"));
    workspace.write("policy.toml", &draft.assert_success().stdout);
    CommandOutput::capture(&mut workspace.ravelin_command("policy check policy.toml"))
        .assert_success();
    let parse_index = |line: &str| line.strip_prefix("pcrs.")?.split(' ').next()?.parse().ok();
    let mut indices = Vec::from_iter(draft.stdout.lines().filter_map(parse_index));
    indices.sort();
    indices
}

fn create_certificate(key_usage: KeyUsagePurpose) -> Vec<u8> {
    let mut parameters = CertificateParams::default();
    parameters.key_usages = vec![key_usage];
    parameters.self_signed(&KeyPair::generate().unwrap()).unwrap().der().to_vec()
}

#[test]
fn firmware_is_required_unless_the_evidence_has_a_cloud_certificate() {
    let evidence = collect_evidence(&Machine::start(""));
    let with_certificate =
        |key_usage| Evidence { certificate: create_certificate(key_usage), ..evidence.clone() };
    assert_eq!(get_required_pcrs(&evidence), [0, 2, 4, 7]);
    assert_eq!(get_required_pcrs(&with_certificate(KeyUsagePurpose::KeyAgreement)), [0, 2, 4, 7]);
    assert_eq!(get_required_pcrs(&with_certificate(KeyUsagePurpose::DigitalSignature)), [4, 7]);

    let Some(capture_directory) = ravelin_tests::get_evidence_directory() else { return };
    let nitro_document = fs::read(capture_directory.join("aws/nitrotpm-document.cose")).unwrap();
    assert_eq!(get_required_pcrs(&Evidence { nitro_document, ..evidence }), [4, 7]);
}

#[test]
fn firmware_is_not_required_on_gce_without_a_certificate() {
    let Some(capture_directory) = ravelin_tests::get_evidence_directory() else { return };
    let log_file = fs::read(capture_directory.join("gce/eventlogs/cos101-sev.bin")).unwrap();
    let machine = Machine::start("");
    for event in EventLog::parse(&log_file).unwrap().events(Bank::Sha256, 0) {
        machine.run_tpm2(&format!("pcrextend 0:sha256={}", hex::encode(event.digest)));
    }
    fs::write(machine.directory().join("tpm/event-log"), &log_file).unwrap();
    assert_eq!(get_required_pcrs(&collect_evidence(&machine)), [4, 7]);
}
