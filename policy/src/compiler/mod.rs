//! Compiles a policy's TOML into the form that is signed, with each value validated and normalized.

mod error;
pub mod source;

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::str::FromStr;

use ravelin_evidence::{cert, requires, sha256};
use ravelin_proto::limits::MAX_RULES;
use ravelin_proto::net::{NetRule, SecretRule, Target};
use ravelin_proto::pattern::Pattern;
use ravelin_proto::policy::{Allows, Callers, Kind, Policy, Requires};
use ravelin_proto::request::Limits;
use ravelin_proto::text::format_parse_error;

pub use self::error::CompileError;
use self::error::{KeyContext, MAX_NAME_BYTES, Result};
use self::source::{Value, Values};
use crate::lint::{check_deny, check_net_rule, is_reserved_variable, is_secret_header};
use crate::units;

/// Returns the DER of each certificate in the file that a policy names, or an error message.
pub type CertificateLoader<'a> = &'a dyn Fn(&str) -> std::result::Result<Vec<Vec<u8>>, String>;

/// Compiles `text`. `load_certificates` reads each certificate file that it names.
pub fn compile_policy(text: &str, load_certificates: CertificateLoader) -> Result<Policy> {
    let source::Policy { name: policy_name, serial, kind } =
        toml::from_str(text).map_err(|error| {
            CompileError::Syntax(format_parse_error(text, error.span(), error.message()))
        })?;
    if kind.is_empty() {
        return Err(CompileError::NoKind);
    }
    let mut kinds = BTreeMap::new();
    for (key, source::Kind { callers, requires, allows }) in kind {
        let key = validate_name(key).in_key("kind")?;
        let format_table_name = |table: &str| format!("[kind.{key}.{table}]");
        let kind = Kind {
            callers: compile_callers(callers).in_key(format_table_name("callers"))?,
            requires: compile_requires(requires, load_certificates)
                .in_key(format_table_name("requires"))?,
            allows: compile_allows(allows, load_certificates)
                .in_key(format_table_name("allows"))?,
        };
        kinds.insert(key, kind);
    }
    let serial = parse_number(&serial.to_string(), "a whole number").in_key("serial")?;
    Ok(Policy { name: validate_name(policy_name).in_key("name")?, serial, kinds })
}

fn compile_callers(input: source::Callers) -> Result<Callers> {
    let id = |text: &str| parse_number(text, "a numeric id, as `id` prints it");
    Ok(Callers {
        uids: parse_list("uids", input.uids, id)?,
        gids: parse_list("gids", input.gids, id)?,
    })
}

fn compile_requires(
    input: source::Requires,
    load_certificates: CertificateLoader,
) -> Result<Requires> {
    let parse_lowercase = |text: &str| Ok(trim_nonempty(text)?.to_ascii_lowercase());
    let parse_line = |text: &str| trim_nonempty(text).map(str::to_owned);
    let ca = |text: &str| match parse_hex(text).ok().and_then(|bytes| bytes.try_into().ok()) {
        Some(fingerprint) => Ok(vec![fingerprint]),
        None => {
            Ok(read_certificates(text, load_certificates)?.iter().map(|der| sha256(der)).collect())
        }
    };
    let mut pcrs = BTreeMap::new();
    for (index, values) in input.pcrs.unwrap_or_default() {
        let values = parse_nonempty_list(&format!("pcrs.{index:?}"), Some(values), parse_hex)?;
        let index: u8 = parse_number(&index, "a PCR's number").in_key("pcrs")?;
        if pcrs.insert(index, values).is_some() {
            return Err(CompileError::DuplicatePcr(index));
        }
    }
    let requires = Requires {
        platform: parse_value(input.platform.trim()).in_key("platform")?,
        project: parse_nonempty_list("project", input.project, parse_lowercase)?,
        region: parse_nonempty_list("region", input.region, parse_lowercase)?,
        zone: parse_nonempty_list("zone", input.zone, parse_lowercase)?,
        instance: parse_nonempty_list("instance", input.instance, parse_lowercase)?,
        cas: parse_nonempty_list("ca", input.ca, ca)?.concat(),
        secure_boot: input.secure_boot.unwrap_or(false),
        confidential: input.confidential.unwrap_or(false),
        pcrs,
        cmdline: parse_nonempty_list("cmdline", input.cmdline, parse_line)?,
        cmdline_has: parse_list("cmdline_has", input.cmdline_has, parse_line)?,
    };
    requires::check(&requires).map(|()| requires).map_err(Into::into)
}

fn compile_allows(input: source::Allows, load_certificates: CertificateLoader) -> Result<Allows> {
    let port = |text: &str| parse_number(text, "a port from 1 to 65535").map(NonZeroU16::get);
    let pids = |text: &str| parse_number(text, "a whole number above 0").map(NonZeroU32::get);
    let secret = |(key, input): (String, _)| {
        compile_secret(key.clone(), input, load_certificates)
            .in_key(format!("secrets.{}", key.escape_debug()))
    };
    Ok(Allows {
        read: parse_list("read", input.read, normalize_path)?,
        write: parse_list("write", input.write, normalize_path)?,
        deny: parse_list("deny", input.deny, parse_deny)?,
        net: parse_list("net", input.net, parse_net_rule)?,
        sockets: parse_list("sockets", input.sockets, normalize_path)?,
        publish: parse_list("publish", input.publish, port)?,
        images: parse_list("images", input.images, normalize_path)?,
        root: input.root.unwrap_or(false),
        secrets: input.secrets.into_iter().flatten().map(secret).collect::<Result<_>>()?,
        limits: Limits {
            memory: parse_optional("memory", input.memory, |text| {
                units::size(text).map_err(CompileError::Malformed)
            })?,
            pids: parse_optional("pids", input.pids, pids)?,
            millicpus: parse_optional("cpus", input.cpus, |text| {
                units::millicpus(text).map_err(CompileError::Malformed)
            })?,
        },
    })
}

fn parse_deny(text: &str) -> Result<Pattern> {
    let pattern: Pattern = parse_value(text)?;
    check_deny(pattern.as_str())?;
    Ok(pattern)
}

fn parse_net_rule(text: &str) -> Result<NetRule> {
    let rule = parse_value(text)?;
    check_net_rule(&rule)?;
    Ok(rule)
}

fn compile_secret(
    key: String,
    input: source::Secret,
    load_certificates: CertificateLoader,
) -> Result<SecretRule> {
    if is_reserved_variable(&key) {
        return Err(CompileError::ReservedVariable(key));
    }
    let host = parse_net_rule(&input.host).in_key("host")?;
    if matches!(host.target, Target::Any | Target::Host) || covers_public_suffix(&host) {
        return Err(CompileError::UnrestrictedSecretHost(host));
    }
    let header = input.header.trim().to_ascii_lowercase();
    if !is_secret_header(&header) {
        return Err(CompileError::InvalidHeader(header));
    }
    let roots = parse_nonempty_list("roots", input.roots, |text| {
        read_certificates(text, load_certificates)
    })?
    .concat();
    Ok(SecretRule { name: validate_name(key)?, host, header, roots })
}

fn parse_optional<T>(
    key: &str,
    value: Option<Value>,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Option<T>> {
    value.map(|value| parse(&value.to_string())).transpose().in_key(key)
}

fn parse_list<T>(
    key: &str,
    values: Option<Values>,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Vec<T>> {
    let values = values.map_or_else(Vec::new, |values| values.0);
    if values.len() > MAX_RULES {
        return Err(CompileError::TooManyEntries(values.len())).in_key(key);
    }
    values.iter().map(|value| parse(&value.to_string()).in_key(key)).collect()
}

/// Like [`parse_list`], for a key whose absence accepts everything. An empty list is ambiguous, so
/// it is an error.
fn parse_nonempty_list<T>(
    key: &str,
    values: Option<Values>,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Vec<T>> {
    if values.as_ref().is_some_and(|values| values.0.is_empty()) {
        return Err(CompileError::EmptyList).in_key(key);
    }
    parse_list(key, values, parse)
}

fn parse_value<T: FromStr<Err: Into<CompileError>>>(text: &str) -> Result<T> {
    text.parse().map_err(Into::into)
}

fn parse_number<T: FromStr>(text: &str, expected: &'static str) -> Result<T> {
    text.trim().parse().map_err(|_| CompileError::UnexpectedValue { text: text.into(), expected })
}

fn trim_nonempty(text: &str) -> Result<&str> {
    Some(text.trim()).filter(|text| !text.is_empty()).ok_or(CompileError::EmptyValue)
}

/// Returns `text` if it is valid in the TPM's record and in a kernel parameter.
pub fn validate_name(text: String) -> Result<String> {
    let rest = text.trim_matches(|character: char| {
        character.is_ascii_alphanumeric() || "._-".contains(character)
    });
    if !rest.is_empty() || !(1..=MAX_NAME_BYTES).contains(&text.len()) {
        return Err(CompileError::InvalidName(text));
    }
    Ok(text)
}

/// Decodes hex, which may have a `0x` prefix or colons, as tpm2-tools and OpenSSL print it.
fn parse_hex(text: &str) -> Result<Vec<u8>> {
    let digits = text.trim().to_ascii_lowercase().replace(':', "");
    hex::decode(digits.trim_start_matches("0x"))
        .map_err(|_| CompileError::UnexpectedValue { text: text.into(), expected: "hex" })
}

/// Returns the absolute path `text` without `.` components or redundant slashes.
pub fn normalize_path(text: &str) -> Result<String> {
    let components: Vec<_> =
        text.split('/').filter(|component| !["", "."].contains(component)).collect();
    if !text.starts_with('/') {
        Err(CompileError::RelativePath(text.into()))
    } else if components.contains(&"..") {
        Err(CompileError::ParentComponent(text.into()))
    } else if text.contains('*') {
        Err(CompileError::GlobInGrant(text.into()))
    } else if text.trim() != text || text.contains(char::is_control) || text.len() > 4095 {
        Err(CompileError::InvalidPath(text.into()))
    } else {
        Ok(format!("/{}", components.join("/")))
    }
}

/// Returns the DER of each certificate in `text`, which is PEM or a file name.
fn read_certificates(text: &str, load_certificates: CertificateLoader) -> Result<Vec<Vec<u8>>> {
    if !text.contains("-----BEGIN") {
        return load_certificates(text).map_err(CompileError::CertificateFile);
    }
    let certificates = Some(cert::split_certificates(text.as_bytes()))
        .filter(|certificates| !certificates.is_empty());
    certificates.ok_or(CompileError::NoCertificate)
}

/// Whether `rule` is a wildcard over an entry of the Public Suffix List, such as `*.co.uk`.
pub fn covers_public_suffix(rule: &NetRule) -> bool {
    let Target::Under(zone) = &rule.target else { return false };
    let suffix = psl::suffix(zone.as_bytes());
    suffix.is_some_and(|suffix| suffix.is_known() && suffix.as_bytes() == zone.as_bytes())
}
