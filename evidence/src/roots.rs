//! The vendors' roots. Only their fingerprints are built in: the certificates are untrusted input.

use ravelin_proto::policy::Platform;

/// A line for each root: its platform, the SHA-256 of its DER, and its name.
pub const BUILT_IN: &str = include_str!("roots.txt");

/// Returns the platform whose root certificate has `fingerprint`.
pub fn find_platform(fingerprint: &[u8; 32]) -> Option<Platform> {
    #[cfg(debug_assertions)]
    if let Some(platform) =
        search_lines(&TEST_ROOTS.lock().expect("the lock is not poisoned"), fingerprint)
    {
        return Some(platform);
    }
    search_lines(BUILT_IN, fingerprint)
}

fn search_lines(lines: &str, fingerprint: &[u8; 32]) -> Option<Platform> {
    let expected = hex::encode(fingerprint);
    lines.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let platform = fields.next()?;
        fields.next().filter(|field| *field == expected).and_then(|_| platform.parse().ok())
    })
}

#[cfg(debug_assertions)]
static TEST_ROOTS: std::sync::Mutex<String> = std::sync::Mutex::new(String::new());

/// Makes this process trust more roots, given in the form of [`BUILT_IN`], for simulated clouds.
/// A release build has no such function, so a call to it there does not compile.
#[cfg(debug_assertions)]
pub fn add_test_roots(lines: &str) {
    // `scripts/check-release` looks for this heading to tell which binaries can reach here.
    let lines = format!("RAVELIN_TEST_ROOTS\n{lines}\n");
    TEST_ROOTS.lock().expect("the lock is not poisoned").push_str(&lines);
}
