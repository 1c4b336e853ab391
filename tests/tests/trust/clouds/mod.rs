//! End-to-end tests of each platform's evidence collection, on a swtpm that is provisioned like
//! that platform under a test CA. None of this has been run on a live cloud.

mod aws;
mod azure;
mod ca;
mod endorsement;
mod gce;
mod guest;
mod pages;
mod renewal;
mod revision;

use std::ops::Deref;
use std::path::PathBuf;
use std::{env, fs};

use ravelin_proto::status::{Proof, Trust};
use ravelin_tests::machine::Machine;

use crate::attestation::{NONCE, attest, verify};
use crate::{
    assert_error_contains, assert_trusted, build_policy_requiring, build_simulator_policy,
    client_command, enroll, run_command, run_helper,
};
use ca::{Ca, TpmKey};

const SIGNING_KEY_ATTRIBUTES: &str =
    "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|sign";

/// An unenrolled machine whose helper trusts a new test CA as a platform's root.
struct Cloud {
    machine: Machine,
    ca: Ca,
}

impl Deref for Cloud {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl Cloud {
    fn new(platform: &str) -> Self {
        // Requires a debug build: the one in RAVELIN_DEBUG_BIN, or else this suite's.
        let suite = env::current_exe().unwrap();
        let programs = env::var_os("RAVELIN_DEBUG_BIN")
            .map_or_else(|| suite.ancestors().nth(2).unwrap().to_owned(), PathBuf::from);
        let machine = Machine::start_from(&programs, &build_simulator_policy(1));
        run_helper(&machine, "unenroll").unwrap();
        let cloud = Self { machine, ca: Ca::new() };
        cloud.write("tpm/test-roots", format!("{platform} {}\n", cloud.ca.fingerprint()));
        cloud.write("root.der", cloud.ca.root.der());
        cloud.write("ca.pem", cloud.ca.intermediate.pem());
        cloud
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.directory().join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.directory().join(name)).unwrap()
    }

    fn has_index(&self, index: u32) -> bool {
        let listing = String::from_utf8(self.run_tpm2("getcap handles-nv-index")).unwrap();
        listing.contains(&format!("{index:#X}"))
    }

    /// Shuts the TPM down in order, then restarts it and the helper.
    fn reboot(&self) {
        self.run_tpm2("shutdown --clear");
        self.stop_uncleanly();
    }

    /// Restarts the TPM and the helper with no TPM2_Shutdown, as after a crash or a forced stop.
    fn stop_uncleanly(&self) {
        self.reset_tpm();
        self.restart();
    }

    /// Defines and writes an NV index, replacing any existing one.
    fn provision(&self, index: u32, content: &[u8]) {
        if self.has_index(index) {
            self.run_tpm2(&format!("nvundefine {index}"));
        }
        self.write("content", content);
        let size = content.len();
        self.run_tpm2(&format!(
            "nvdefine {index} -s {size} -a ownerwrite|ownerread|authread|no_da"
        ));
        self.run_tpm2(&format!("nvwrite {index} -C o -i content"));
    }

    /// Runs a command that creates `key.ctx`, and returns that key.
    fn create_key(&self, arguments: &str) -> TpmKey {
        self.run_tpm2(&format!("{arguments} -c key.ctx"));
        self.run_tpm2("readpublic -c key.ctx -f der -o key.der -n key.name");
        self.run_tpm2("flushcontext -t");
        TpmKey(self.read("key.der"))
    }

    fn persist_key(&self, handle: u32) {
        self.run_tpm2(&format!("evictcontrol -c key.ctx {handle}"));
        self.run_tpm2("flushcontext -t");
    }

    fn enroll(&self, requires: &str) -> Result<String, String> {
        enroll(self, &build_policy_requiring(1, requires), "--chain root.der --chain ca.pem")
    }

    #[track_caller]
    fn assert_certified(&self, platform: &str) -> Trust {
        let trust = assert_trusted(self);
        assert_eq!((trust.platform.as_deref(), trust.proof), (Some(platform), Proof::Certified));
        trust
    }

    /// Attests as the caller, then verifies the evidence against `instance` as an external
    /// verifier.
    fn verify(&self, instance: &str) -> Result<serde_json::Value, String> {
        attest(self, NONCE).unwrap();
        verify(self, NONCE, instance)
    }
}

#[test]
fn tpm_without_certificates_is_no_platform_but_can_be_pinned() {
    let cloud = Cloud::new("gce");
    for platform in ["gce", "aws", "azure", "hardware", "simulator"] {
        assert_error_contains(
            cloud.enroll(&format!("platform = '{platform}'")),
            &format!("expected {platform}"),
        );
    }
    assert!(cloud.enroll("platform = 'any'").unwrap().contains("unproven"));
    let trust = assert_trusted(&cloud);
    assert!(run_command(client_command(&cloud).arg("status")).unwrap().contains("unproven"));
    assert_eq!((&trust.platform, trust.proof), (&None, Proof::Pinned));
    assert_eq!(cloud.verify(&trust.instance.unwrap()).unwrap()["proof"], "pinned");
}

#[test]
fn disabled_bank_is_rejected_and_another_is_used_if_the_policy_allows_any() {
    let cloud = Cloud::new("gce");
    cloud.run_tpm2("pcrallocate sha256:none+sha384:all");
    cloud.reset_tpm();
    let pcr = format!("platform = 'any'\npcrs.7 = '{}'", "0".repeat(64));
    assert_error_contains(cloud.enroll(&pcr), "no sha256 PCRs");
    cloud.enroll("platform = 'any'").unwrap();
    assert_trusted(&cloud);
}
