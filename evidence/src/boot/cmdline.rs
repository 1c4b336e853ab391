//! Verifies the kernel command line against its measurement and the policy's requirements.

use ravelin_proto::policy::Requires;

use crate::log::{Event, EventLog};
use crate::{Bank, VerificationError};

/// The component that measured the command line.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Loader {
    /// Into PCR 8, with every command that it ran.
    Grub,
    /// The kernel's own EFI stub, first into PCR 9: a direct boot, a UKI or systemd-boot.
    Kernel,
}

/// Returns `cmdline` without the `BOOT_IMAGE=` argument that GRUB prepends.
pub fn strip_boot_image(cmdline: &str) -> &str {
    let cmdline = cmdline.trim_ascii();
    let image = split_arguments(cmdline).next().filter(|_| cmdline.starts_with("BOOT_IMAGE="));
    // The kernel may split inside a multi-byte character. In that case nothing is stripped.
    cmdline.get(image.map_or(0, <[u8]>::len)..).unwrap_or(cmdline).trim_ascii_start()
}

/// Returns the command line of each kernel that GRUB loaded, or `None` if PCR 8 has other events.
///
/// The label before an event's first space is not measured, so a command line is identified by its
/// position after a command that loads a kernel.
pub fn find_grub_cmdlines<'a>(log: &EventLog<'a>, bank: Bank) -> Option<Vec<&'a [u8]>> {
    let payloads: Vec<_> = log.events(bank, 8).map(get_grub_payload).collect::<Option<_>>()?;
    let is_load_command = |payload: &[u8]| {
        [&b"linux "[..], b"linuxefi ", b"linux16 "]
            .iter()
            .any(|argument| payload.starts_with(argument))
    };
    let lines = payloads.windows(2).filter(|pair| is_load_command(pair[0])).map(|pair| pair[1]);
    (!payloads.is_empty()).then(|| lines.collect())
}

fn get_grub_payload(event: Event<'_>) -> Option<&[u8]> {
    let payload = event.data.splitn(2, |byte| *byte == b' ').nth(1)?;
    let without_nul = payload.strip_suffix(b"\0").unwrap_or(payload);
    // Red Hat's GRUB 2.02 measures the closing NUL too.
    (event.measures(without_nul) || event.measures(payload)).then_some(without_nul)
}

/// Checks that `log` has a measurement of `cmdline`, which is in the format of `/proc/cmdline`.
pub fn verify_measurement(
    log: &EventLog,
    bank: Bank,
    cmdline: &str,
) -> Result<Loader, VerificationError> {
    let cmdline = cmdline.strip_suffix('\n').unwrap_or(cmdline);
    let build_error = |found: String, cause| {
        VerificationError::new("cmdline", format!("a measurement of {cmdline:?}"), found, cause)
    };
    let changed = "The running kernel was not started with that command line: \
                   it may add parameters of its own, or have come by kexec";
    let unmeasured = "Only GRUB with its tpm module, or the EFI stub of Linux 6.1 and later, \
                      measures the command line";
    if let Some(lines) = find_grub_cmdlines(log, bank) {
        let payload = cmdline.strip_prefix("BOOT_IMAGE=").map(str::as_bytes);
        return match lines.iter().find(|line| Some(**line) != payload) {
            Some(other) => {
                Err(build_error(format!("one of \"{}\"", other.escape_ascii()), changed))
            }
            None if lines.is_empty() => Err(build_error("none".into(), unmeasured)),
            None => Ok(Loader::Grub),
        };
    }
    let utf16_cmdline = super::encode_utf16_le(&format!("{cmdline}\0"));
    let is_match = |event: Event| {
        event.measures(&utf16_cmdline) || event.measures(&utf16_cmdline[..utf16_cmdline.len() - 2])
    };
    // Older systemd-boot uses PCR 8 too. Any other event there could be a relabeled GRUB event.
    if !log.events(bank, 8).next().is_none_or(is_match) {
        return Err(build_error("events in PCR 8 that are neither it nor GRUB's".into(), changed));
    }
    match log.events(bank, 9).next() {
        Some(first) if is_match(first) => Ok(Loader::Kernel),
        Some(first) if first.data.ends_with(b"LOADED_IMAGE::LoadOptions\0") => {
            Err(build_error("one of another command line".into(), changed))
        }
        _ => Err(build_error("none".into(), unmeasured)),
    }
}

pub(super) fn check(requires: &Requires, cmdline: &str) -> Result<(), VerificationError> {
    let found = strip_boot_image(cmdline);
    let cause = "The machine was booted with other parameters: \
                 restore them in the boot loader, or sign a policy that allows them";
    let lines = &requires.cmdline;
    if !lines.is_empty()
        && !lines
            .iter()
            .any(|line| split_arguments(strip_boot_image(line)).eq(split_arguments(found)))
    {
        return Err(VerificationError::new(
            "cmdline",
            crate::error::format_alternatives(lines),
            format!("{found:?}"),
            cause,
        ));
    }
    let actual = parse_parameters(cmdline);
    let required: Vec<_> =
        requires.cmdline_has.iter().flat_map(|payload| parse_parameters(payload)).collect();
    // Precedence between repeated parameters varies, so any other value is a conflict.
    let is_conflicting = |parameter: &Parameter| {
        !required.contains(parameter)
            && required.iter().any(|requirement| requirement.0 == parameter.0)
    };
    if required.iter().any(|requirement| !actual.contains(requirement))
        || actual.iter().any(is_conflicting)
    {
        let expected = format!("{:?} and no other setting of them", requires.cmdline_has);
        return Err(VerificationError::new("cmdline_has", expected, format!("{found:?}"), cause));
    }
    Ok(())
}

/// A name and its value.
type Parameter = (Vec<u8>, Option<Vec<u8>>);

/// Splits `cmdline` as the kernel does: at its whitespace bytes, outside quotes.
fn split_arguments(cmdline: &str) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let arguments = cmdline.as_bytes().split(move |byte| {
        is_quoted ^= *byte == b'"';
        !is_quoted && matches!(byte, b' ' | b'\t'..=b'\r' | 0xa0)
    });
    arguments.filter(|argument| !argument.is_empty())
}

/// Parses the parameters before `--`, after which arguments go to init.
fn parse_parameters(cmdline: &str) -> Vec<Parameter> {
    let parameter = |argument: &[u8]| {
        let argument = argument.strip_prefix(b"\"").map_or(argument, strip_closing_quote);
        let mut fields = argument.splitn(2, |byte| *byte == b'=');
        let name = fields.next().unwrap_or_default().to_vec();
        (
            name,
            fields
                .next()
                .map(|value| value.strip_prefix(b"\"").map_or(value, strip_closing_quote).to_vec()),
        )
    };
    let parameters = split_arguments(cmdline).map(parameter);
    let parameters = parameters.take_while(|(name, value)| name != b"--" || value.is_some());
    let normalize_dash = |byte| if byte == b'-' { b'_' } else { byte };
    parameters
        .map(|(name, value)| (name.into_iter().map(normalize_dash).collect(), value))
        .collect()
}

fn strip_closing_quote(payload: &[u8]) -> &[u8] {
    payload.strip_suffix(b"\"").unwrap_or(payload)
}
