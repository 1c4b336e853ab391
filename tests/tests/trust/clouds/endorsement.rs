//! `hardware` and `custom-ca`: an endorsement certificate, and proof that this TPM has its private key.

use std::time::Duration;
use std::{fs, thread};

use rcgen::KeyUsagePurpose::{KeyAgreement, KeyEncipherment};

use super::Cloud;
use super::ca::{Ca, build_certificate_params};
use crate::tpm_proxy::{
    CREATE_PRIMARY, QUOTE, TpmProxy, build_message, forward, get_message_code, read_u32,
};
use crate::{assert_error_contains, assert_untrusted, build_policy_requiring, enroll, run_shell};

const RSA: u32 = 0x01c0_0002;
const P256: u32 = 0x01c0_000a;

/// Has `ca` certify the TPM's RSA or P-256 endorsement key, and returns the certificate.
fn issue_endorsement_certificate(cloud: &Cloud, ca: &Ca, index: u32) -> Vec<u8> {
    let (algorithm, usage) =
        if index == RSA { ("rsa", KeyEncipherment) } else { ("ecc", KeyAgreement) };
    let key = cloud.create_key(&format!("createek -G {algorithm}"));
    let leaf = ca.issue(&build_certificate_params("Test TPM", usage), &key);
    cloud.provision(index, &[&leaf[..], &[0xff; 100]].concat());
    leaf
}

#[test]
fn hardware_tpm_is_certified_to_the_helper_and_only_pinned_to_an_external_verifier() {
    for index in [P256, RSA] {
        let cloud = Cloud::new("hardware");
        issue_endorsement_certificate(&cloud, &cloud.ca, index);
        cloud.enroll("platform = 'hardware'").unwrap();
        let instance = cloud.assert_certified("hardware").instance.unwrap();
        assert_eq!(cloud.verify(&instance).unwrap()["proof"], "pinned");
    }
}

#[test]
fn slow_rsa_key_generation_does_not_time_out() {
    let cloud = Cloud::new("hardware");
    issue_endorsement_certificate(&cloud, &cloud.ca, RSA);
    cloud.enroll("platform = 'hardware'").unwrap();
    let _proxy = TpmProxy::new(&cloud, |command| {
        // The type and the name's hash, with which an RSA key's template starts.
        if get_message_code(&command) == CREATE_PRIMARY
            && command.windows(4).any(|bytes| bytes == [0, 1, 0, 0xb])
        {
            thread::sleep(Duration::from_secs(22));
        }
        forward(&command)
    });
    cloud.assert_certified("hardware");
}

#[test]
fn intermediate_on_the_chip_is_used() {
    let cloud = Cloud::new("hardware");
    issue_endorsement_certificate(&cloud, &cloud.ca, P256);
    let enroll =
        || enroll(&cloud, &build_policy_requiring(1, "platform = 'hardware'"), "--chain root.der");
    assert_error_contains(enroll(), "Test CA");
    let (start, end) = cloud.ca.intermediate.der().split_at(200);
    cloud.provision(0x01c0_0100, start);
    cloud.provision(0x01c0_0101, end);
    enroll().unwrap();
    cloud.assert_certified("hardware");
}

#[test]
fn only_the_ca_in_the_policy_certifies_and_its_certificate_is_found_among_others() {
    let cloud = Cloud::new("hardware");
    let manufacturer_ca = Ca::new();
    issue_endorsement_certificate(&cloud, &manufacturer_ca, P256);
    let requires = "platform = 'custom-ca'\nca = 'ca.pem'";
    assert_error_contains(cloud.enroll(requires), "Test CA");
    issue_endorsement_certificate(&cloud, &cloud.ca, RSA);
    cloud.enroll(requires).unwrap();
    cloud.assert_certified("custom-ca");
    cloud.install(&build_policy_requiring(
        2,
        &format!("platform = 'custom-ca'\nca = '{}'", manufacturer_ca.fingerprint()),
    ));
    assert_untrusted(&cloud, "Test");
}

#[test]
fn tpm_that_swtpm_setup_provisioned_is_certified_by_either_key() {
    let cloud = Cloud::new("hardware");
    let provision = "mkdir site made; touch options
        printf '%s\n' statedir=$PWD/site signingkey=$PWD/site/key.pem issuercert=$PWD/site/ca.pem \
            certserial=$PWD/site/serial >localca.conf
        printf '%s\n' create_certs_tool=$(command -v swtpm_localca) \
            create_certs_tool_config=$PWD/localca.conf create_certs_tool_options=$PWD/options >setup.conf
        swtpm_setup --tpm2 --tpmstate made --config setup.conf --create-ek-cert
        cp made/tpm2-00.permall tpm; cp site/ca.pem ca.pem";
    run_shell(&cloud, provision);
    cloud.reset_tpm();
    cloud.enroll("platform = 'custom-ca'\nca = 'ca.pem'").unwrap();
    cloud.assert_certified("custom-ca");
    cloud.run_tpm2("nvundefine -C p 0x01c00016");
    cloud.assert_certified("custom-ca");
}

#[test]
fn real_certificate_copied_into_another_tpm_is_rejected() {
    let Some(captures) = ravelin_tests::get_evidence_directory() else { return };
    let captured = |name| fs::read(captures.join("bare-metal").join(name)).unwrap();
    let cloud = Cloud::new("gce");
    cloud.provision(RSA, &captured("ek/nuvoton-unsorted-rdn.der"));
    cloud.write("ca.pem", captured("ca/nuvoton-root-2111.pem"));
    assert_error_contains(cloud.enroll("platform = 'hardware'"), "copied from another machine");
}

#[test]
fn tpm_that_only_claims_anothers_endorsement_key_is_rejected() {
    let genuine = Cloud::new("hardware");
    let fake = Cloud::new("hardware");
    issue_endorsement_certificate(&fake, &fake.ca, P256);
    fake.enroll("platform = 'hardware'").unwrap();
    fake.provision(P256, &issue_endorsement_certificate(&genuine, &fake.ca, P256));
    assert_untrusted(&fake, "copied from another machine");

    let fields = |cloud: &Cloud| {
        let key = cloud.read("key.der");
        [key[27..59].to_vec(), key[59..].to_vec(), cloud.read("key.name")]
    };
    let swaps: Vec<_> = fields(&fake).into_iter().zip(fields(&genuine)).collect();
    let _proxy = TpmProxy::new(&fake, move |command| {
        if get_message_code(&command) == QUOTE {
            // It cannot know the session's key, so it quotes without the session and guesses an HMAC.
            let parameters = &command[18 + read_u32(&command, 14) as usize..];
            let password = [0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];
            let response =
                forward(&build_message(0x8002, QUOTE, &[&command[10..14], &password, parameters]))?;
            let quote = &response[10..response.len() - 5];
            let guess = [&[0, 32][..], &[7; 32]].concat();
            return Some(build_message(0x8002, 0, &[quote, &guess, &[1], &guess]));
        }
        let mut response = forward(&command)?;
        for (actual, claimed) in &swaps {
            if let Some(offset) = response.windows(actual.len()).position(|bytes| bytes == actual) {
                response[offset..offset + actual.len()].copy_from_slice(claimed);
            }
        }
        Some(response)
    });
    assert_untrusted(&fake, "did not prove that it holds its endorsement key");
}

/// Templates H-1 and H-2 of the TCG's EK Credential Profile.
#[test]
fn high_range_rsa_2048_and_p256_certificates_are_used() {
    let policy_b = "ca3d0a99a2b93906f7a3342414efcfb3a385d44cd1fd459089d19b5071c0b7a0";
    let attributes =
        "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|adminwithpolicy|restricted|decrypt";
    for (index, algorithm, usage) in
        [(0x01c0_0012, "rsa2048", KeyEncipherment), (0x01c0_0014, "ecc256", KeyAgreement)]
    {
        let cloud = Cloud::new("hardware");
        cloud.write("policy-b", hex::decode(policy_b).unwrap());
        let key = cloud.create_key(&format!(
            "createprimary -C e -g sha256 -G {algorithm}:null:aes128cfb -a {attributes} -L policy-b"
        ));
        cloud.provision(index, &cloud.ca.issue(&build_certificate_params("Test TPM", usage), &key));
        cloud.enroll("platform = 'hardware'").unwrap();
        cloud.assert_certified("hardware");
    }
}
