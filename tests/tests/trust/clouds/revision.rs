//! A TPM of specification revision 1.83 or later, such as Azure's newer vTPM.

use super::{Cloud, azure};
use crate::run_helper;
use crate::tpm_proxy::{
    GET_CAPABILITY, TpmProxy, build_message, forward, get_message_code, read_u32,
};

const TPM_CAP_TPM_PROPERTIES: u32 = 6;
/// TPM_PT_FIRMWARE_SVN and TPM_PT_FIRMWARE_MAX_SVN, which follow the last fixed property of swtpm.
const ADDED_PROPERTIES: [u32; 2] = [0x12f, 0x130];

/// Adds the fixed properties that the TCG's reference code has reported since revision 1.83.
pub fn emulate_revision_183(cloud: &Cloud) -> TpmProxy<'_> {
    TpmProxy::new(cloud, |command| {
        let response = forward(&command)?;
        if get_message_code(&command) != GET_CAPABILITY
            || read_u32(&command, 10) != TPM_CAP_TPM_PROPERTIES
        {
            return Some(response);
        }
        let first_tag = read_u32(&command, 14);
        let max_count = read_u32(&command, 18) as usize;
        let mut properties = response[19..].to_vec();
        for tag in ADDED_PROPERTIES {
            if (0x100..=tag).contains(&first_tag) && properties.len() / 8 < max_count {
                properties.extend([tag, 1].map(u32::to_be_bytes).concat());
            }
        }
        let count = (properties.len() as u32 / 8).to_be_bytes();
        Some(build_message(0x8001, 0, &[&response[10..15], &count, &properties]))
    })
}

#[test]
fn record_is_read_on_revision_183() {
    let cloud = Cloud::new("gce");
    let _proxy = emulate_revision_183(&cloud);
    cloud.enroll("platform = 'any'").unwrap();
    assert_eq!(run_helper(&cloud, "secret list").unwrap(), "");
}

#[test]
fn certificate_larger_than_one_read_is_read_on_revision_183() {
    let (cloud, key) = azure::create_vm();
    azure::certify(&cloud, &key, "TrustedVM", 20);
    let _proxy = emulate_revision_183(&cloud);
    cloud.enroll("platform = 'azure'").unwrap();
    cloud.assert_certified("azure");
}
