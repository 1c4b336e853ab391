//! Parses the instance identity in a certificate from Google.

use x509_parser::der_parser::asn1_rs::{Any, Class, FromDer, Oid, Sequence, Tag, oid};

use super::Identity;
use crate::VerificationError;
use crate::cert::Certificate;

const INSTANCE_OID: Oid = oid!(1.3.6.1.4.1.11129.2.1.21);

pub(super) fn fill_identity(
    leaf: &Certificate,
    identity: &mut Identity,
) -> Result<(), VerificationError> {
    let extension = leaf.x509.get_extension_unique(&INSTANCE_OID).ok().flatten();
    match extension.and_then(|extension| parse_instance_extension(extension.value, identity)) {
        Some(true) => Ok(()),
        production => Err(VerificationError::new(
            "platform",
            "a certificate that names a production GCE instance",
            if production.is_some() { "a test instance" } else { "no instance" },
            "Google issued it for something else",
        )),
    }
}

/// Fills in `identity`, and returns whether it is a production instance.
fn parse_instance_extension(extension: &[u8], identity: &mut Identity) -> Option<bool> {
    let (_, fields) = Sequence::from_der(extension).ok()?;
    let (rest, zone) = <&str>::from_der(&fields.content).ok()?;
    let (rest, project_number) = u64::from_der(rest).ok()?;
    let (rest, project) = <&str>::from_der(rest).ok()?;
    let (rest, instance) = u64::from_der(rest).ok()?;
    let (rest, name) = <&str>::from_der(rest).ok()?;
    identity.region = zone.rsplit_once('-').map(|(region, _)| region.to_owned());
    identity.zone = Some(zone.to_owned());
    identity.project = Some(project.to_owned());
    identity.project_number = Some(project_number.to_string());
    identity.instance = Some(instance.to_string());
    identity.name = Some(name.to_owned());
    let production = find_tagged_field(rest, 0)
        .and_then(|properties| Sequence::from_der(properties).ok())
        .and_then(|(_, properties)| {
            Some(bool::from_der(find_tagged_field(&properties.content, 1)?).ok()?.1)
        });
    Some(production == Some(true))
}

/// Returns the contents of the field with the explicit tag `tag`.
fn find_tagged_field(mut fields: &[u8], tag: u32) -> Option<&[u8]> {
    loop {
        let (rest, field) = Any::from_der(fields).ok()?;
        if (field.class(), field.tag()) == (Class::ContextSpecific, Tag(tag)) {
            return Some(field.data);
        }
        fields = rest;
    }
}
