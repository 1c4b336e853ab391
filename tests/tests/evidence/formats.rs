//! Stored formats: signed policies and evidence.

use ravelin_evidence::policy::{self, Error};
use ravelin_evidence::{Bank, Evidence, Statement, sha256};
use ravelin_proto::net::SecretRule;
use ravelin_proto::policy::{Allows, Callers, Platform, Policy, Requires};
use ravelin_proto::request::Limits;
use ring::signature::KeyPair;

use crate::assert_verification_fails;
use crate::forge::{self, owner_key};

/// Never regenerate these: every release must read them.
const POLICY_V1: &str = include_str!("policy-v1.hex");
const EVIDENCE_V1: &str = include_str!("evidence-v1.hex");

fn decode_hex(text: &str) -> Vec<u8> {
    hex::decode(text.split_whitespace().collect::<String>()).unwrap()
}

/// Every field has a distinct value, so that reordering any two is detected.
fn full_policy() -> Policy {
    let list_of = |text: &str| vec![text.to_owned()];
    let mut policy = forge::policy(Requires {
        platform: Platform::Gce,
        project: list_of("project"),
        region: list_of("region"),
        zone: list_of("zone"),
        instance: list_of("instance"),
        cas: vec![[0xca; 32]],
        secure_boot: true,
        confidential: false,
        pcrs: [(7, vec![vec![7; 32]])].into(),
        cmdline: list_of("whole"),
        cmdline_has: list_of("part"),
    });
    let kind = policy.kinds.get_mut("ci").unwrap();
    kind.callers = Callers { uids: vec![1001], gids: vec![2002] };
    kind.allows = Allows {
        read: list_of("/read"),
        write: list_of("/write"),
        deny: vec!["/write/*.key".parse().unwrap()],
        net: vec!["*.example.com:443".parse().unwrap()],
        sockets: list_of("/socket"),
        publish: vec![8080],
        secrets: vec![SecretRule {
            name: "token".into(),
            host: "api.example.com".parse().unwrap(),
            header: "authorization".into(),
            roots: vec![vec![0x30, 0]],
        }],
        limits: Limits { memory: Some(1 << 30), pids: Some(256), millicpus: Some(1500) },
        ..Allows::default()
    };
    policy
}

fn full_evidence() -> Evidence {
    Evidence {
        statement: Statement {
            nonce: b"nonce".into(),
            owner: [1; 32],
            policy: [2; 32],
            kind: "ci".into(),
            simulator: true,
        },
        key: b"key".into(),
        quote: b"quote".into(),
        signature: b"signature".into(),
        bank: Bank::Sha384,
        pcrs: [(7, vec![7; 48])].into(),
        event_log: b"event".into(),
        systemd_log: b"systemd".into(),
        cmdline: "quiet".into(),
        certificate: b"leaf".into(),
        chain: vec![b"ca".into()],
        nitro_document: b"nitro".into(),
        hcl_report: b"hcl".into(),
    }
}

#[test]
fn signed_policy_of_version_1_still_opens() {
    let owner = sha256(owner_key(1).public_key().as_ref());
    let verified = policy::verify(&decode_hex(POLICY_V1), Some(&owner)).unwrap();
    assert_eq!(verified.policy(), &full_policy());
    assert_eq!(verified.id().owner, hex::encode(owner));
    let order = "any simulator gce aws azure hardware custom-ca".split(' ');
    for (number, name) in order.enumerate() {
        assert_eq!(postcard::from_bytes::<Platform>(&[number as u8]).unwrap().name(), name);
    }
}

#[test]
fn policy_is_signed_in_version_2_only_if_it_has_a_key_of_that_version() {
    let sign = |policy: &Policy| policy::sign(policy, &owner_key(1)).unwrap();
    assert_eq!(sign(&full_policy()), decode_hex(POLICY_V1));
    for (images, root) in [(vec!["/cache".to_owned()], false), (Vec::new(), true)] {
        let mut policy = full_policy();
        let allows = &mut policy.kinds.get_mut("ci").unwrap().allows;
        (allows.images, allows.root) = (images, root);
        let mut file = sign(&policy);
        assert_eq!(file[8..10], [2, 0]);
        assert_eq!(policy::verify(&file, None).unwrap().policy(), &policy);
        for (version, expected) in
            [(0, Error::Version(0)), (1, Error::Signature), (3, Error::Version(3))]
        {
            file[8] = version;
            assert_eq!(policy::verify(&file, None).unwrap_err(), expected);
        }
    }
}

#[test]
fn evidence_of_version_1_still_opens() {
    let mut file = decode_hex(EVIDENCE_V1);
    let evidence = Evidence::decode(&file).unwrap();
    assert_eq!(evidence, full_evidence());
    let signed = "48b9ae125a96ccff56f78ba06b55a9ef5653ca7a8ef24439bad9a70a1a987a66";
    assert_eq!(hex::encode(evidence.statement.qualifying_data()), signed);
    assert_verification_fails(Evidence::decode(&[&file[..], &[0]].concat()), &["does not decode"]);
    file[8] = 2;
    assert_verification_fails(Evidence::decode(&file), &["format 2", "upgrade"]);
}

#[test]
fn signed_policy_with_any_byte_changed_added_or_cut_is_rejected() {
    let file = decode_hex(POLICY_V1);
    for offset in 0..file.len() {
        for bit in [0x01, 0x80] {
            let mut changed = file.clone();
            changed[offset] ^= bit;
            assert!(policy::verify(&changed, None).is_err(), "byte {offset}");
        }
        assert!(policy::verify(&file[..offset], None).is_err(), "cut at {offset}");
    }
    assert_eq!(policy::verify(&[&file[..], b"\n"].concat(), None).unwrap_err(), Error::Signature);
}

#[test]
fn signer_is_checked_before_anything_is_decoded() {
    let owner = sha256(owner_key(1).public_key().as_ref());
    let other_key = owner_key(2);
    let mut file = [b"RVPOLICY\x01\0", other_key.public_key().as_ref(), b"\xff no policy"].concat();
    file.extend(other_key.sign(&file).as_ref());
    assert!(matches!(policy::verify(&file, Some(&owner)), Err(Error::Owner { .. })));
    assert_eq!(policy::verify(&file, None).unwrap_err(), Error::Malformed);
    *file.last_mut().unwrap() ^= 1;
    assert_eq!(policy::verify(&file, None).unwrap_err(), Error::Signature);
}

#[test]
fn policy_over_the_limit_is_neither_signed_nor_read() {
    let huge = Policy { name: "a".repeat(policy::MAX_BYTES), ..full_policy() };
    assert_eq!(policy::sign(&huge, &owner_key(1)), Err(Error::TooLong));
    assert_eq!(policy::verify(&vec![0; policy::MAX_BYTES + 1], None).unwrap_err(), Error::TooLong);
}
