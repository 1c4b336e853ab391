//! The TOML schema of a policy, for parsing and for printing.

use std::collections::BTreeMap;
use std::fmt;

use ravelin_proto::policy as signed;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub name: String,
    pub serial: Value,
    pub kind: BTreeMap<String, Kind>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Kind {
    #[serde(default)]
    pub callers: Callers,
    pub requires: Requires,
    #[serde(default)]
    pub allows: Allows,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Callers {
    pub uids: Option<Values>,
    pub gids: Option<Values>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Requires {
    pub platform: String,
    pub project: Option<Values>,
    pub region: Option<Values>,
    pub zone: Option<Values>,
    pub instance: Option<Values>,
    pub ca: Option<Values>,
    pub secure_boot: Option<bool>,
    pub confidential: Option<bool>,
    pub cmdline: Option<Values>,
    pub cmdline_has: Option<Values>,
    pub pcrs: Option<BTreeMap<String, Values>>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Allows {
    pub read: Option<Values>,
    pub write: Option<Values>,
    pub deny: Option<Values>,
    pub net: Option<Values>,
    pub sockets: Option<Values>,
    pub publish: Option<Values>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<Values>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<bool>,
    pub memory: Option<Value>,
    pub pids: Option<Value>,
    pub cpus: Option<Value>,
    pub secrets: Option<BTreeMap<String, Secret>>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub host: String,
    pub header: String,
    pub roots: Option<Values>,
}

/// A string or a number. Both are accepted, because users quote numbers and omit quotes from ids.
#[derive(Deserialize, Serialize)]
#[serde(untagged, expecting = "expected a string or a number")]
pub enum Value {
    Text(String),
    Integer(u64),
    Float(f64),
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(formatter),
            Self::Integer(number) => number.fmt(formatter),
            Self::Float(number) => number.fmt(formatter),
        }
    }
}

/// A list, or a single value without brackets.
#[derive(Serialize)]
pub struct Values(pub Vec<Value>);

impl<'de> Deserialize<'de> for Values {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Values {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string, a whole number or a list of them")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self(vec![Value::Text(text.into())]))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self(vec![Value::Integer(number)]))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        self.visit_u64(number.try_into().map_err(|_| E::custom("it cannot be negative"))?)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sequence: A) -> Result<Self, A::Error> {
        while let Some(value) = sequence.next_element()? {
            self.0.push(value);
        }
        Ok(self)
    }
}

fn into_values(values: impl Iterator<Item = Value>) -> Option<Values> {
    Some(Values(values.collect())).filter(|values| !values.0.is_empty())
}

fn to_strings(items: impl IntoIterator<Item: ToString>) -> Option<Values> {
    into_values(items.into_iter().map(|item| Value::Text(item.to_string())))
}

fn to_numbers(items: &[impl Copy + Into<u64>]) -> Option<Values> {
    into_values(items.iter().map(|item| Value::Integer((*item).into())))
}

impl From<&signed::Policy> for Policy {
    fn from(policy: &signed::Policy) -> Self {
        let kind = |(name, kind): (&String, &signed::Kind)| {
            let signed::Callers { uids, gids } = &kind.callers;
            let callers = Callers { uids: to_numbers(uids), gids: to_numbers(gids) };
            (
                name.clone(),
                Kind { callers, requires: (&kind.requires).into(), allows: (&kind.allows).into() },
            )
        };
        Self {
            name: policy.name.clone(),
            serial: Value::Integer(policy.serial),
            kind: policy.kinds.iter().map(kind).collect(),
        }
    }
}

impl From<&signed::Requires> for Requires {
    fn from(requires: &signed::Requires) -> Self {
        let pcr = |(index, values): (&u8, &Vec<Vec<u8>>)| {
            Some((index.to_string(), to_strings(values.iter().map(hex::encode))?))
        };
        Self {
            platform: requires.platform.to_string(),
            project: to_strings(&requires.project),
            region: to_strings(&requires.region),
            zone: to_strings(&requires.zone),
            instance: to_strings(&requires.instance),
            ca: to_strings(requires.cas.iter().map(hex::encode)),
            secure_boot: requires.secure_boot.then_some(true),
            confidential: requires.confidential.then_some(true),
            cmdline: to_strings(&requires.cmdline),
            cmdline_has: to_strings(&requires.cmdline_has),
            pcrs: (!requires.pcrs.is_empty())
                .then(|| requires.pcrs.iter().filter_map(pcr).collect()),
        }
    }
}

impl From<&signed::Allows> for Allows {
    fn from(allows: &signed::Allows) -> Self {
        let secrets = allows.secrets.iter().map(|rule| {
            let roots = to_strings(rule.roots.iter().map(|der| encode_pem("CERTIFICATE", der)));
            (
                rule.name.clone(),
                Secret { host: rule.host.to_string(), header: rule.header.clone(), roots },
            )
        });
        let size = |bytes: u64| match bytes.trailing_zeros() {
            30.. => Value::Text(format!("{}G", bytes >> 30)),
            20.. => Value::Text(format!("{}M", bytes >> 20)),
            _ => Value::Integer(bytes),
        };
        Self {
            read: to_strings(&allows.read),
            write: to_strings(&allows.write),
            deny: to_strings(&allows.deny),
            net: to_strings(&allows.net),
            sockets: to_strings(&allows.sockets),
            publish: to_numbers(&allows.publish),
            images: to_strings(&allows.images),
            root: allows.root.then_some(true),
            memory: allows.limits.memory.map(size),
            pids: allows.limits.pids.map(|pids| Value::Integer(pids.into())),
            cpus: allows.limits.millicpus.map(|milli| Value::Float(f64::from(milli) / 1000.0)),
            secrets: (!allows.secrets.is_empty()).then(|| secrets.collect()),
        }
    }
}

/// Encodes `der` as a PEM block with Unix line endings.
pub fn encode_pem(label: &str, der: &[u8]) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), unix)
}
