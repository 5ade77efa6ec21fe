//! Checks how deep and how full a JSON text is, before any memory is taken for its values.

use crate::Result;
use crate::error::invalid;

const MAX_NESTING: usize = 64;

/// Refuses JSON that nests too deep, or whose lists and objects have more than `max_values` members
/// in all. Whether it is JSON at all is for the parser to say.
pub fn check_outline(json: &[u8], max_values: usize) -> Result<()> {
    let (mut depth, mut values, mut bytes) = (0usize, 0, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
            }
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => continue,
        }
        if depth > MAX_NESTING {
            return Err(invalid!("its JSON nests more than {MAX_NESTING} deep"));
        }
        if values > max_values {
            return Err(invalid!("its JSON has more than {max_values} values"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_and_commas_in_text_do_not_count() {
        let json = format!(r#"["\\", "\"{}", 3]"#, "[,".repeat(100));
        assert!(check_outline(json.as_bytes(), 3).is_ok());
        assert!(check_outline(json.as_bytes(), 2).is_err());
    }
}
