//! Writes differences in git's patch format.

use std::collections::BTreeSet;
use std::io::{self, Cursor, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::read::ZlibEncoder;
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use similar::{Algorithm, DiffTag};

use super::comparison::{Comparison, Difference};
use super::file_tree::Contents;
use super::renames::{find_renames, hash_stream};
use super::status::{EntryType, Status};
use super::{ChangeError, Context, Result};

/// A larger file is written as binary data, which needs no memory.
const MAX_TEXT_BYTES: usize = 16 << 20;
const CONTEXT_LINE_COUNT: usize = 3;
/// After this time, the hunks of a file are correct but no longer minimal.
const LINE_DIFF_TIMEOUT: Duration = Duration::from_secs(1);
const BINARY_LINE_BYTES: u64 = 52;
const BASE85_DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const SYMLINK_MODE: u32 = 0o120000;

pub struct PatchOptions<'a> {
    /// Whether each difference is included.
    pub selection: &'a [bool],
    /// The directory that the patch's paths are relative to.
    pub root: &'a Path,
    /// Whether the repository names its objects by SHA-256. Git checks the names of binary files.
    pub uses_sha256: bool,
}

/// Writes what git can represent: regular files with their executable bits, and symlinks.
pub fn write_patch(
    comparison: &Comparison,
    options: &PatchOptions,
    output: &mut dyn Write,
) -> Result<()> {
    let renames = find_renames(comparison, |index| options.selection[index]);
    let rename_sources: BTreeSet<_> = renames.values().copied().collect();
    let mut writer = PatchWriter { comparison, options, output };
    for (index, difference) in comparison.differences.iter().enumerate() {
        if !options.selection[index] || rename_sources.contains(&index) {
            continue;
        }
        if let Some(source) = renames.get(&index) {
            writer.write_rename(&comparison.differences[*source], difference)?;
            continue;
        }
        match [difference.old, difference.new].map(get_git_mode) {
            [None, None] => {}
            [Some(old), Some(new)] if (old == SYMLINK_MODE) != (new == SYMLINK_MODE) => {
                writer.write_file(difference, [Some(old), None])?;
                writer.write_file(difference, [None, Some(new)])?;
            }
            [old, new] if old == new && difference.has_same_contents => {}
            modes => writer.write_file(difference, modes)?,
        }
    }
    Ok(())
}

fn get_git_mode(status: Option<Status>) -> Option<u32> {
    match status? {
        Status { entry_type: EntryType::Symlink, .. } => Some(SYMLINK_MODE),
        Status { entry_type: EntryType::File, mode, .. } if mode & 0o100 == 0 => Some(0o100644),
        Status { entry_type: EntryType::File, .. } => Some(0o100755),
        _ => None,
    }
}

/// Returns the header lines for a file with these old and new modes.
fn format_modes(modes: [Option<u32>; 2]) -> String {
    match modes {
        [None, Some(new)] => format!("new file mode {new:o}\n"),
        [Some(old), None] => format!("deleted file mode {old:o}\n"),
        [Some(old), Some(new)] if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),
        _ => String::new(),
    }
}

struct PatchWriter<'a> {
    comparison: &'a Comparison,
    options: &'a PatchOptions<'a>,
    output: &'a mut dyn Write,
}

impl PatchWriter<'_> {
    fn write_bytes(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.output.write_all(bytes.as_ref()).map_err(ChangeError::Output)
    }

    /// Returns the path with `prefix`, as a C string literal if it has a byte that needs quoting.
    fn format_path(&self, prefix: &str, difference: &Difference) -> String {
        let path = &difference.absolute_path;
        let bytes = path.strip_prefix(self.options.root).unwrap_or(path).as_os_str().as_bytes();
        let is_literal = |byte: &u8| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\');
        let escaped = String::from_iter(bytes.iter().map(|byte| match byte {
            b'"' | b'\\' => format!("\\{}", char::from(*byte)),
            b' '..=b'~' => char::from(*byte).to_string(),
            _ => format!("\\{byte:03o}"),
        }));
        let quote = if bytes.iter().all(is_literal) { "" } else { "\"" };
        format!("{quote}{prefix}{escaped}{quote}")
    }

    fn write_header(
        &mut self,
        old: &Difference,
        new: &Difference,
        modes: [Option<u32>; 2],
    ) -> Result<()> {
        let old_path = self.format_path("a/", old);
        let new_path = self.format_path("b/", new);
        self.write_bytes(format!("diff --git {old_path} {new_path}\n{}", format_modes(modes)))
    }

    fn write_rename(&mut self, source: &Difference, destination: &Difference) -> Result<()> {
        self.write_header(source, destination, [source.old, destination.new].map(get_git_mode))?;
        let [source, destination] = [source, destination].map(|side| self.format_path("", side));
        self.write_bytes(format!(
            "similarity index 100%\nrename from {source}\nrename to {destination}\n"
        ))
    }

    /// Writes the patch of one file. A side whose mode is `None` counts as absent.
    fn write_file(&mut self, difference: &Difference, modes: [Option<u32>; 2]) -> Result<()> {
        let [old_mode, new_mode] = modes;
        let side = Difference {
            old: old_mode.and(difference.old),
            new: new_mode.and(difference.new),
            ..difference.clone()
        };
        self.write_header(&side, &side, modes)?;
        if side.has_same_contents {
            return Ok(());
        }
        let is_text = |contents: &Vec<u8>| !contents.contains(&0);
        let old = self.comparison.read_old(&side, MAX_TEXT_BYTES)?.filter(is_text);
        let new = self.comparison.read_new(&side, MAX_TEXT_BYTES)?.filter(is_text);
        let Some((old, new)) = old.zip(new) else { return self.write_binary(&side) };
        if old == new {
            return Ok(());
        }
        let [old_path, new_path] = [("a/", old_mode), ("b/", new_mode)].map(|(prefix, mode)| {
            mode.map_or("/dev/null".into(), |_| self.format_path(prefix, &side))
        });
        self.write_bytes(format!("--- {old_path}\n+++ {new_path}\n"))?;
        write_hunks(&old, &new, self.output).map_err(ChangeError::Output)
    }

    fn write_binary(&mut self, difference: &Difference) -> Result<()> {
        let path = &difference.absolute_path;
        let old_name = self.hash_blob(difference.old, self.comparison.open_old(difference)?);
        let new_name = self.hash_blob(difference.new, self.comparison.open_new(difference)?);
        let old_name = old_name.context_path(path)?;
        let new_name = new_name.context_path(path)?;
        let size = difference.new.map_or(0, |new| new.size);
        self.write_bytes(format!(
            "index {old_name}..{new_name}\nGIT binary patch\nliteral {size}\n"
        ))?;
        let contents = create_reader(self.comparison.open_new(difference)?).take(size);
        let mut compressed = ZlibEncoder::new(contents, Compression::fast());
        let mut chunk = Vec::new();
        while (&mut compressed)
            .take(BINARY_LINE_BYTES)
            .read_to_end(&mut chunk)
            .context_path(path)?
            > 0
        {
            self.write_bytes(encode_binary_line(&chunk))?;
            chunk.clear();
        }
        self.write_bytes("\n")
    }

    /// Returns git's object name for `contents`, which is all zeros for an absent file.
    fn hash_blob(&self, status: Option<Status>, contents: Contents) -> io::Result<String> {
        let algorithm = if self.options.uses_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY };
        let Some(Status { size, .. }) = status else {
            return Ok("00".repeat(algorithm.output_len()));
        };
        let mut context = digest::Context::new(algorithm);
        context.update(format!("blob {size}\0").as_bytes());
        hash_stream(context, create_reader(contents).take(size)).map(hex::encode)
    }
}

fn create_reader(contents: Contents) -> Box<dyn Read> {
    match contents {
        Contents::File(file) => Box::new(file),
        Contents::Symlink(target) => Box::new(Cursor::new(target.into_os_string().into_vec())),
        Contents::None => Box::new(io::empty()),
    }
}

/// Encodes 1 to 52 bytes as a letter for their count, and git's base 85.
fn encode_binary_line(bytes: &[u8]) -> Vec<u8> {
    let length = bytes.len() as u8;
    let mut line = vec![if length <= 26 { b'A' + length - 1 } else { b'a' + length - 27 }];
    for group in bytes.chunks(4) {
        let mut padded = [0; 4];
        padded[..group.len()].copy_from_slice(group);
        let value = u32::from_be_bytes(padded);
        line.extend(
            (0..5).rev().map(|power| BASE85_DIGITS[(value / 85_u32.pow(power) % 85) as usize]),
        );
    }
    line.push(b'\n');
    line
}

fn write_hunks(old: &[u8], new: &[u8], output: &mut dyn Write) -> io::Result<()> {
    // To git, only a line feed ends a line.
    let [old, new] =
        [old, new].map(|text| text.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let deadline = Some(Instant::now() + LINE_DIFF_TIMEOUT);
    let operations = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    // The start that an operation gives for the side that it does not change is not reliable.
    let mut old_start = 0;
    let mut new_start = 0;
    for hunk in similar::group_diff_ops(operations, CONTEXT_LINE_COUNT) {
        if let Some(first) = hunk.first().filter(|first| first.tag() == DiffTag::Equal) {
            old_start = first.old_range().start;
            new_start = first.new_range().start;
        }
        let old_count = hunk.iter().map(|operation| operation.old_range().len()).sum();
        let new_count = hunk.iter().map(|operation| operation.new_range().len()).sum();
        let format_range = |start: usize, count: usize| format!("{},{count}", start + count.min(1));
        let old_range = format_range(old_start, old_count);
        writeln!(output, "@@ -{old_range} +{} @@", format_range(new_start, new_count))?;
        for operation in hunk {
            let (tag, old_range, new_range) = operation.as_tag_tuple();
            match tag {
                DiffTag::Equal => write_lines(b' ', &old[old_range], output)?,
                DiffTag::Delete => write_lines(b'-', &old[old_range], output)?,
                DiffTag::Insert => write_lines(b'+', &new[new_range], output)?,
                DiffTag::Replace => {
                    write_lines(b'-', &old[old_range], output)?;
                    write_lines(b'+', &new[new_range], output)?;
                }
            }
        }
    }
    Ok(())
}

fn write_lines(prefix: u8, lines: &[&[u8]], output: &mut dyn Write) -> io::Result<()> {
    for line in lines {
        output.write_all(&[prefix])?;
        output.write_all(line)?;
        if !line.ends_with(b"\n") {
            output.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}
