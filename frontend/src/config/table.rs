//! Deserializes a TOML table into a struct, with errors that name the key.

use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use toml::{Table, Value};

use super::error::ConfigError;

pub fn deserialize_table<T: DeserializeOwned>(table: &Table) -> Result<T, ConfigError> {
    let entries = table.iter().map(|(key, value)| (key.as_str(), Entry { key, value }));
    T::deserialize(MapDeserializer::new(entries))
}

/// Returns the keys of `T`, which must have `deny_unknown_fields`.
pub fn list_keys<T: DeserializeOwned>() -> &'static [&'static str] {
    // Serde passes the field names to the error for an unknown key.
    match deserialize_table::<T>(&Table::from_iter([(String::new(), Value::Boolean(false))])) {
        Err(ConfigError::UnknownKey { known_keys, .. }) => known_keys,
        _ => &[],
    }
}

/// Returns the entry of `known_keys` that `key` equals or is a likely misspelling of.
pub fn find_nearest_key<'a>(key: &str, known_keys: &[&'a str]) -> Option<&'a str> {
    let key = key.get(..64).unwrap_or(key).to_ascii_lowercase().replace('-', "_");
    let distances = known_keys.iter().map(|known| (strsim::osa_distance(&key, known), *known));
    distances.filter(|(distance, known)| *distance <= 1 + known.len() / 6).min().map(|pair| pair.1)
}

/// The deserializer of one key's value.
struct Entry<'a> {
    key: &'a str,
    value: &'a Value,
}

impl<'de> Deserializer<'de> for Entry<'_> {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        self.value.clone().deserialize_any(visitor).map_err(|error| self.wrap_error(&error))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        visitor.visit_some(self.value.clone()).map_err(|error| self.wrap_error(&error))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl Entry<'_> {
    fn wrap_error(&self, error: &toml::de::Error) -> ConfigError {
        ConfigError::InvalidValue { key: self.key.into(), message: error.message().into() }
    }
}

impl IntoDeserializer<'_, ConfigError> for Entry<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
