//! Matches a path against many literal paths and globs at once, one component at a time.
//!
//! Matching ignores letter case, because some file systems treat `.ENV` and `.env` as one name.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use fast_glob::glob_match;

type NodeIndex = usize;

/// The root node of the absolute patterns.
const ABSOLUTE_ROOT: NodeIndex = 0;
/// The root node of the relative patterns, which match at any depth.
const RELATIVE_ROOT: NodeIndex = 1;

/// A trie of patterns, each with a value.
pub struct PathMatcher<T> {
    nodes: Vec<Node<T>>,
    /// Indexed by a hash of the directory. Most paths are in the same one as a recent path. It
    /// is boxed because a plan is moved several times, and each page of stack costs a fault.
    cache: OnceLock<Box<[Mutex<Option<CachedPrefix>>; 32]>>,
}

struct Node<T> {
    literal_edges: BTreeMap<Vec<u8>, NodeIndex>,
    glob_edges: Vec<(Glob, NodeIndex)>,
    /// The node that a `**` component leads to.
    recursive_edge: Option<NodeIndex>,
    /// Whether a `**` led here, so that any component stays at this node.
    is_recursive: bool,
    /// The values of the patterns that end here.
    values: Vec<T>,
}

/// The result of matching a directory.
struct CachedPrefix {
    directory: Vec<u8>,
    includes_relative: bool,
    active_nodes: Vec<NodeIndex>,
    /// The nodes with values that the directory or an ancestor matched, outermost first.
    matched_nodes: Vec<NodeIndex>,
}

/// One component of a pattern.
#[derive(Clone, Copy)]
pub enum Component<'a> {
    Literal(&'a [u8]),
    /// It also matches its own text, as a directory named `[id]` needs.
    Glob(&'a str),
}

/// The patterns that could still match under a path. Two directories with equal states deny the
/// same descendants, so one may be renamed to the other.
#[derive(Debug, PartialEq)]
pub struct MatchState {
    active_nodes: Vec<NodeIndex>,
    /// Whether a pattern continues through this particular path, and not through any path.
    pub is_pattern_prefix: bool,
    /// The state under each matcher of exceptions, or `None` where one matches the path itself.
    pub(crate) exception_states: Vec<Option<MatchState>>,
}

impl MatchState {
    pub fn can_match_descendants(&self) -> bool {
        !self.active_nodes.is_empty()
    }

    /// Whether every pattern that continues under this path continues in the same way under `other`.
    pub(crate) fn is_subset_of(&self, other: &Self) -> bool {
        self.active_nodes.iter().all(|index| other.active_nodes.contains(index))
    }
}

pub fn is_glob(component: &str) -> bool {
    component.contains(['*', '?', '[', '{', '\\'])
}

/// Returns `text` as a glob that matches only itself.
pub fn escape_glob(text: &str) -> String {
    let escape =
        |character| "*?[]{}!\\".contains(character).then_some('\\').into_iter().chain([character]);
    text.chars().flat_map(escape).collect()
}

/// Splits the absolute `path` into literal components.
pub fn split_literal_path(path: &Path) -> impl Iterator<Item = Component<'_>> {
    path.iter().skip(1).map(|name| Component::Literal(name.as_bytes()))
}

pub fn split_glob(glob: &str) -> impl Iterator<Item = Component<'_>> {
    glob.split('/').filter(|component| !component.is_empty()).map(Component::Glob)
}

fn split_components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|component| !component.is_empty())
}

/// Maps all the names that a case-insensitive file system could treat as equal to one of them.
pub(crate) fn fold_case(name: &[u8]) -> Cow<'_, [u8]> {
    if !name.iter().any(|byte| byte.is_ascii_uppercase() || !byte.is_ascii()) {
        return name.into();
    }
    match str::from_utf8(name) {
        Ok(unicode) if !unicode.is_ascii() => {
            unicode.to_uppercase().to_lowercase().into_bytes().into()
        }
        _ => name.to_ascii_lowercase().into(),
    }
}

/// Whether two paths differ at most in letter case, so that every pattern treats them as equal.
pub fn equals_ignoring_case(first: &Path, second: &Path) -> bool {
    let [first, second] =
        [first, second].map(|path| split_components(path.as_os_str().as_bytes()).map(fold_case));
    first.eq(second)
}

/// A hash for small tables, in which a collision costs only time.
pub fn hash_bytes(bytes: &[u8]) -> usize {
    bytes.iter().fold(0_u8, |sum, byte| sum.wrapping_add(*byte)).into()
}

#[derive(PartialEq)]
struct Glob {
    case_folded: Vec<u8>,
    /// The original, if it has a `?` or a class, which case folding and multi-byte characters break.
    case_sensitive: Option<Vec<u8>>,
}

impl Glob {
    fn new(glob: &str) -> Self {
        // `glob_match` would treat a leading `!` as negation.
        let glob = format!("{}{glob}", if glob.starts_with('!') { "\\" } else { "" });
        Self {
            case_folded: fold_case(glob.as_bytes()).into(),
            case_sensitive: glob.contains(['?', '[']).then(|| to_single_bytes(glob.as_bytes())),
        }
    }

    fn matches(&self, name: &[u8], folded_name: &[u8]) -> bool {
        glob_match(&self.case_folded, folded_name)
            || self
                .case_sensitive
                .as_ref()
                .is_some_and(|glob| glob_match(glob, to_single_bytes(name)))
    }
}

/// Maps each character to one byte, because `glob_match` counts bytes.
fn to_single_bytes(name: &[u8]) -> Vec<u8> {
    let to_byte = |character: char| {
        if character.is_ascii() { character as u8 } else { character as u8 | 0x80 }
    };
    String::from_utf8_lossy(name).chars().map(to_byte).collect()
}

impl<T> Default for PathMatcher<T> {
    fn default() -> Self {
        let mut matcher = Self { nodes: Vec::new(), cache: Default::default() };
        matcher.add_node(false);
        matcher.add_node(true);
        matcher
    }
}

impl<T> PathMatcher<T> {
    fn add_node(&mut self, is_recursive: bool) -> NodeIndex {
        self.nodes.push(Node {
            literal_edges: BTreeMap::new(),
            glob_edges: Vec::new(),
            recursive_edge: None,
            is_recursive,
            values: Vec::new(),
        });
        self.nodes.len() - 1
    }

    /// Adds the pattern that has these `components`.
    pub fn insert<'a>(
        &mut self,
        is_absolute: bool,
        components: impl IntoIterator<Item = Component<'a>>,
        value: T,
    ) {
        self.cache = Default::default();
        let mut index = if is_absolute { ABSOLUTE_ROOT } else { RELATIVE_ROOT };
        for component in components {
            index = match component {
                Component::Glob("**") if self.nodes[index].is_recursive => index,
                Component::Glob("**") => {
                    let child =
                        self.nodes[index].recursive_edge.unwrap_or_else(|| self.add_node(true));
                    *self.nodes[index].recursive_edge.insert(child)
                }
                Component::Glob(glob) if is_glob(glob) => {
                    let child = self.add_literal_edge(index, glob.as_bytes());
                    let edge = (Glob::new(glob), child);
                    if !self.nodes[index].glob_edges.contains(&edge) {
                        self.nodes[index].glob_edges.push(edge);
                    }
                    child
                }
                Component::Glob(name) => self.add_literal_edge(index, name.as_bytes()),
                Component::Literal(name) => self.add_literal_edge(index, name),
            };
        }
        self.nodes[index].values.push(value);
    }

    /// Returns the child of `parent` for `name`, which is created if necessary.
    fn add_literal_edge(&mut self, parent: NodeIndex, name: &[u8]) -> NodeIndex {
        let name = fold_case(name).into_owned();
        let child = self.nodes[parent]
            .literal_edges
            .get(&name)
            .copied()
            .unwrap_or_else(|| self.add_node(false));
        *self.nodes[parent].literal_edges.entry(name).or_insert(child)
    }

    /// Adds the node `index` to `active_nodes`, with the node that its `**` edge leads to.
    fn activate_node(&self, active_nodes: &mut Vec<NodeIndex>, index: NodeIndex) {
        for index in [index].into_iter().chain(self.nodes[index].recursive_edge) {
            if !active_nodes.contains(&index) {
                active_nodes.push(index);
            }
        }
    }

    /// Adds the nodes that `name` leads to from `active_nodes` to `next_nodes`.
    fn match_component(
        &self,
        active_nodes: &[NodeIndex],
        name: &[u8],
        next_nodes: &mut Vec<NodeIndex>,
    ) {
        let folded_name = fold_case(name);
        for &index in active_nodes {
            let node = &self.nodes[index];
            let globs = node.glob_edges.iter().filter(|(glob, _)| glob.matches(name, &folded_name));
            let literal = node.literal_edges.get(&*folded_name).copied();
            for child in globs
                .map(|(_, child)| *child)
                .chain(literal)
                .chain(node.is_recursive.then_some(index))
            {
                self.activate_node(next_nodes, child);
            }
        }
    }

    fn match_directory(&self, directory: &[u8], includes_relative: bool) -> CachedPrefix {
        let mut active_nodes = Vec::new();
        let mut next_nodes = Vec::new();
        let mut matched_nodes = Vec::new();
        self.activate_node(&mut active_nodes, ABSOLUTE_ROOT);
        active_nodes.extend(includes_relative.then_some(RELATIVE_ROOT));
        for name in split_components(directory) {
            self.match_component(&active_nodes, name, &mut next_nodes);
            matched_nodes
                .extend(next_nodes.iter().filter(|index| !self.nodes[**index].values.is_empty()));
            std::mem::swap(&mut active_nodes, &mut next_nodes);
            next_nodes.clear();
        }
        CachedPrefix { directory: directory.into(), includes_relative, active_nodes, matched_nodes }
    }

    /// Calls `on_match` with the value of each pattern that matches `path` or an ancestor, outermost
    /// first. Relative patterns apply only with `includes_relative`.
    pub fn match_path<'a>(
        &'a self,
        path: &Path,
        includes_relative: bool,
        mut on_match: impl FnMut(&'a T),
    ) -> MatchState {
        let path = path.as_os_str().as_bytes();
        let (directory, file_name) =
            path.split_at(path.iter().rposition(|byte| *byte == b'/').unwrap_or(0));
        let cache = self.cache.get_or_init(Box::default);
        let cache_slot = &cache[hash_bytes(directory) % cache.len()];
        let mut cached = cache_slot.lock().unwrap_or_else(PoisonError::into_inner);
        cached.take_if(|prefix| {
            prefix.directory != directory || prefix.includes_relative != includes_relative
        });
        let prefix =
            cached.get_or_insert_with(|| self.match_directory(directory, includes_relative));
        let mut report_values =
            |index: &NodeIndex| self.nodes[*index].values.iter().for_each(&mut on_match);
        prefix.matched_nodes.iter().for_each(&mut report_values);
        let mut active_nodes = Vec::with_capacity(8);
        if let Some(name) = split_components(file_name).next() {
            self.match_component(&prefix.active_nodes, name, &mut active_nodes);
            active_nodes.iter().for_each(report_values);
        } else {
            active_nodes.extend(&prefix.active_nodes);
        }
        let has_edges =
            |node: &Node<T>| !node.literal_edges.is_empty() || node.recursive_edge.is_some();
        active_nodes.retain(|index| has_edges(&self.nodes[*index]));
        active_nodes.sort_unstable();
        let is_pattern_prefix = active_nodes.iter().any(|index| !self.nodes[*index].is_recursive);
        MatchState { active_nodes, is_pattern_prefix, exception_states: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_matcher(pattern: &str) -> PathMatcher<()> {
        let mut matcher = PathMatcher::default();
        matcher.insert(pattern.starts_with('/'), split_glob(pattern), ());
        matcher
    }

    fn matches(pattern: &str, path: &str) -> bool {
        let mut is_matched = false;
        build_matcher(pattern).match_path(path.as_ref(), true, |()| is_matched = true);
        is_matched
    }

    #[test]
    fn patterns_match_their_paths_and_descendants() {
        for (pattern, matching, other) in [
            ("**/.env", "/w/a/.env", "/w/a/.envrc"),
            (".env", "/w/.ENV/key", "/w/x.env"),
            ("*.pem", "/w/.hidden.pem", "/w/a.pem.txt"),
            ("/w/*/key", "/w/a/key", "/w/a/b/key"),
            ("/w/**/key", "/w/key", "/x/w/key"),
            ("conf/key", "/w/conf/conf/key", "/w/conf/a/key"),
            ("app/[id]", "/w/app/[id]/page", "/w/app/x"),
            ("*.{pem,key}", "/w/a.key", "/w/a.crt"),
            ("[!A-Z]*.k", "/w/abc.k", "/w/Abc.k"),
            ("?.k", "/w/é.k", "/w/éé.k"),
            (".ssh", "/w/.ſsh", "/w/.sh"),
            ("a/!*", "/a/!x", "/a/x"),
            ("*.pem", "/w/a\\b\n.pem", "/w/pem"),
        ] {
            assert!(matches(pattern, matching), "{pattern} {matching}");
            assert!(!matches(pattern, other), "{pattern} {other}");
        }
    }

    #[test]
    fn cache_changes_no_result() {
        let mut random = fastrand::Rng::with_seed(6);
        let mut total_count = 0;
        for pattern in ["ab/**", "/ab/*/c", "ba/c", "**/c/ab"] {
            let reused_matcher = build_matcher(pattern);
            for _ in 0..3000 {
                // `ab` and `ba` have the same hash.
                let pick_component = |_| ["/ab", "/ba", "/c"][random.usize(..3)];
                let path: String = (0..1 + total_count % 4).map(pick_component).collect();
                let includes_relative = random.bool();
                let [cached, uncached] =
                    [&reused_matcher, &build_matcher(pattern)].map(|matcher| {
                        let mut match_count = 0;
                        (
                            matcher.match_path(path.as_ref(), includes_relative, |()| {
                                match_count += 1
                            }),
                            match_count,
                        )
                    });
                assert_eq!(cached, uncached, "{pattern} {path} {includes_relative}");
                total_count += 1 + uncached.1;
            }
        }
        assert!(total_count > 12_500);
    }

    #[test]
    fn directories_with_equal_states_deny_the_same_descendants() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut generate_path = |components: &[&str], max_length| -> String {
            (0..random.usize(1..=max_length))
                .map(|_| format!("/{}", components[random.usize(..components.len())]))
                .collect()
        };
        let mut comparison_count = 0;
        for round in 0..5000 {
            let pattern = generate_path(&["a", "b", "*", "**", "a*"], 3) + "/b";
            let pattern = &pattern[round % 2..];
            let [source, destination, suffix] =
                [(); 3].map(|()| generate_path(&["a", "b", "ab", "c"], 3));
            let get_state =
                |path: &str| build_matcher(pattern).match_path(path.as_ref(), true, |()| ());
            if !matches(pattern, &source)
                && !matches(pattern, &destination)
                && get_state(&source) == get_state(&destination)
            {
                let [before, after] = [&source, &destination]
                    .map(|directory| matches(pattern, &format!("{directory}{suffix}")));
                assert_eq!(before, after, "{pattern}: {source} to {destination}, {suffix}");
                comparison_count += 1;
            }
        }
        assert!(comparison_count > 1000);
    }
}
