//! Lenient value types: a number may be quoted, and a single-item list needs no brackets.

use std::time::Duration;

use ravelin_proto::net::NetRule;
use ravelin_proto::publish::PublishRule;
use serde::Deserialize;
use toml::Value;

use crate::{Via, units};

#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    #[error("a string or a number goes here, and this is a TOML {0}")]
    NotScalar(&'static str),
    #[error("a string or a list goes here, not {0}")]
    BooleanInList(bool),
    #[error("{0:?} is not true or false")]
    NotBoolean(String),
    #[error("{0:?} is not a whole number above 0")]
    NotPositiveInteger(String),
    #[error("{0:?} is too large")]
    IntegerTooLarge(String),
    #[error("{text:?} is not one of {}", choices.join(", "))]
    UnknownChoice { text: String, choices: Vec<&'static str> },
    /// From a parser that the flag of the same name uses too.
    #[error("{0}")]
    Malformed(String),
}

/// A type that is parsed from the text that its flag would be given.
pub trait FromText: Sized {
    fn from_text(text: &str) -> Result<Self, ValueError>;
}

/// One value, written as a string, a number or a boolean.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Value", bound = "T: FromText")]
pub struct Scalar<T>(pub T);

impl<T: FromText> TryFrom<Value> for Scalar<T> {
    type Error = ValueError;

    fn try_from(value: Value) -> Result<Self, ValueError> {
        let text = match value {
            Value::String(text) => text,
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            Value::Boolean(boolean) => boolean.to_string(),
            other => return Err(ValueError::NotScalar(other.type_str())),
        };
        T::from_text(&text).map(Self)
    }
}

/// The values of a repeatable flag: an array, or one value alone.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Value", bound = "T: FromText")]
pub struct List<T>(pub Vec<T>);

impl<T: FromText> TryFrom<Value> for List<T> {
    type Error = ValueError;

    fn try_from(value: Value) -> Result<Self, ValueError> {
        let values = match value {
            Value::Array(values) => values,
            value => vec![value],
        };
        let parse_item = |value| match value {
            Value::Boolean(boolean) => Err(ValueError::BooleanInList(boolean)),
            value => Scalar::try_from(value).map(|Scalar(item)| item),
        };
        values.into_iter().map(parse_item).collect::<Result<_, _>>().map(Self)
    }
}

/// Returns the items of a list whose key may be absent.
pub fn into_items<T>(list: Option<List<T>>) -> Vec<T> {
    list.map_or_else(Vec::new, |List(items)| items)
}

/// Environment variables. One with no value is passed on from this process.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Environment(pub Vec<(String, Option<String>)>);

impl TryFrom<Value> for Environment {
    type Error = ValueError;

    fn try_from(value: Value) -> Result<Self, ValueError> {
        let mut variables = Vec::new();
        if let Value::Table(table) = value {
            for (name, value) in table {
                variables.push((name, Some(Scalar::try_from(value)?.0)));
            }
            return Ok(Self(variables));
        }
        for assignment in List::<String>::try_from(value)?.0 {
            variables.push(match assignment.split_once('=') {
                Some((name, value)) => (name.into(), Some(value.into())),
                None => (assignment, None),
            });
        }
        Ok(Self(variables))
    }
}

pub struct ByteCount(pub u64);
pub struct Millicpus(pub u32);
pub struct Positive<T>(pub T);

impl FromText for String {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        Ok(text.into())
    }
}

impl FromText for bool {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        text.trim().to_ascii_lowercase().parse().map_err(|_| ValueError::NotBoolean(text.into()))
    }
}

impl<T: TryFrom<u64>> FromText for Positive<T> {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        let number = text.trim().parse().ok().filter(|number: &u64| *number > 0);
        let number = number.ok_or_else(|| ValueError::NotPositiveInteger(text.into()))?;
        T::try_from(number).map(Self).map_err(|_| ValueError::IntegerTooLarge(text.into()))
    }
}

impl FromText for ByteCount {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        units::size(text).map(Self).map_err(ValueError::Malformed)
    }
}

impl FromText for Millicpus {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        units::millicpus(text).map(Self).map_err(ValueError::Malformed)
    }
}

impl FromText for Duration {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        units::duration(text).map_err(ValueError::Malformed)
    }
}

impl FromText for NetRule {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        text.parse::<Self>().map_err(|error| ValueError::Malformed(error.to_string()))
    }
}

impl FromText for PublishRule {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        text.parse::<Self>().map_err(|error| ValueError::Malformed(error.to_string()))
    }
}

impl FromText for crate::Mount {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        text.parse::<Self>().map_err(|error| ValueError::Malformed(error.to_string()))
    }
}

impl FromText for Via {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        text.parse().map_err(ValueError::Malformed)
    }
}

/// Returns the value of the entry of `choices` that `text` names, in any letter case.
pub fn parse_choice<T: Copy>(text: &str, choices: &[(&'static str, T)]) -> Result<T, ValueError> {
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
        Some((_, value)) => Ok(*value),
        None => {
            let choices = choices.iter().map(|(name, _)| *name).collect();
            Err(ValueError::UnknownChoice { text: text.into(), choices })
        }
    }
}
