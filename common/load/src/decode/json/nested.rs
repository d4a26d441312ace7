//! Searches the ignored members of JSON rows for nested fields that are named like columns that the
//! rows lack.
//!
//! Every key is examined, so the outcome does not depend on the order of the rows. That stays cheap
//! because nothing is parsed, and each distinct path is compared with the columns only once.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use super::members::JsonMember;
use crate::decode::field_names::{FieldNames, NESTING_MAX, SlotCandidate};

/// The trie node that is the parent of a row's top-level members.
const ROOT: usize = 0;

/// Whether a member is an object or an array, or has a flattened name such as `address.city`.
#[inline]
pub fn is_nested((key, value): &JsonMember) -> bool {
    value.get().starts_with(['{', '[']) || key.contains('.')
}

/// For each slot in `names`, finds the first row that has a nested field named like it.
pub fn find(
    names: &FieldNames,
    members: &[(usize, JsonMember)],
) -> BTreeMap<usize, (usize, SlotCandidate)> {
    let mut paths = PathTrie {
        names,
        nodes: vec![TrieNode::default()],
        children: HashMap::new(),
        last: ROOT,
        found: Vec::new(),
    };
    let (mut first, mut parents) = (BTreeMap::new(), Vec::new());
    for (row, (key, value)) in members {
        let member = paths.visit(ROOT, key);
        paths.scan(member, value.get(), &mut parents);
        for candidate in paths.found.drain(..) {
            first.entry(candidate.slot).or_insert((*row, candidate));
        }
    }
    first
}

/// The paths that have been seen, as a trie.
struct PathTrie<'a> {
    names: &'a FieldNames,
    nodes: Vec<TrieNode<'a>>,
    children: HashMap<(usize, &'a str), usize>,
    /// The node that was visited last.
    last: usize,
    found: Vec<SlotCandidate>,
}

#[derive(Default)]
struct TrieNode<'a> {
    parent: usize,
    /// The key as it is written. Below the top level, it has not been unescaped.
    key: &'a str,
    /// The node that was last visited after this one. Rows tend to repeat their keys in the same
    /// order, so trying it first saves a hash lookup.
    next: usize,
}

impl<'a> PathTrie<'a> {
    /// Visits each key within `text`, which is valid JSON and the value of `node`.
    fn scan(&mut self, mut node: usize, text: &'a str, parents: &mut Vec<usize>) {
        let (bytes, mut at, mut string) = (text.as_bytes(), 0, 0..0);
        while at < bytes.len() {
            match bytes[at] {
                b'"' => {
                    let start = at + 1;
                    at = start;
                    while bytes[at] != b'"' {
                        at += 1 + usize::from(bytes[at] == b'\\');
                    }
                    string = start..at;
                }
                b':' if parents.len() <= NESTING_MAX => {
                    node = self.visit(parents[parents.len() - 1], &text[string.clone()]);
                }
                b'{' => parents.push(node),
                b'}' => node = parents.pop().unwrap_or(ROOT),
                _ => {}
            }
            at += 1;
        }
    }

    #[inline]
    fn visit(&mut self, parent: usize, key: &'a str) -> usize {
        let mut node = self.nodes[self.last].next;
        if node == ROOT || self.nodes[node].parent != parent || self.nodes[node].key != key {
            node = match self.children.get(&(parent, key)) {
                Some(node) => *node,
                None => self.add(parent, key),
            };
            self.nodes[self.last].next = node;
        }
        self.last = node;
        node
    }

    fn add(&mut self, parent: usize, key: &'a str) -> usize {
        let node = self.nodes.len();
        self.nodes.push(TrieNode {
            parent,
            key,
            next: ROOT,
        });
        self.children.insert((parent, key), node);
        let name = self.name(node);
        let name = match name.rsplit_once('.') {
            Some((_, last)) if parent == ROOT => last,
            None if parent == ROOT => return node,
            _ => &name,
        };
        let found = self.names.nested_candidates(name, || self.path(node));
        self.found.extend(found);
        node
    }

    fn name(&self, node: usize) -> Cow<'a, str> {
        let TrieNode { parent, key, .. } = self.nodes[node];
        match parent != ROOT && key.contains('\\') {
            true => serde_json::from_str(&format!("\"{key}\"")).map_or(key.into(), Cow::Owned),
            false => key.into(),
        }
    }

    fn path(&self, node: usize) -> String {
        match self.nodes[node].parent {
            ROOT => format!("{:.200}", self.name(node)),
            parent => format!("{}.{:.200}", self.path(parent), self.name(node)),
        }
    }
}
