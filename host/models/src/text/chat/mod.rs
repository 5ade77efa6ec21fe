//! Renders a conversation with a model's Jinja template, as transformers does, in bounded time
//! and memory.

mod meter;
mod python;
mod rewrite;

use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use minijinja::value::{Kwargs, Value};
use minijinja::{Environment, ErrorKind, context};

use self::meter::Meter;
use crate::error::{Error, Result};
use crate::files::limits::check_size;

pub(super) const MAX_TEMPLATE: usize = 256 << 10;
/// Instructions allowed for a conversation, and for each of its messages. The meter's count too.
const FUEL: u64 = 600_000;
const FUEL_PER_MESSAGE: u64 = 60_000;
/// The bytes of the result, and of any one value, beyond four times those of the messages.
const MAX_ADDED_BYTES: usize = 1 << 20;
/// The bytes that a template may read and make, beyond its passes over the messages.
const WORK: usize = 32 << 20;
/// Those passes, and more for each message: a template may look at all the others for each.
const PASSES: usize = 64;
const PASSES_PER_MESSAGE: usize = 4;
/// In minijinja's units, of which a macro's call takes several.
const MAX_RECURSION: usize = 200;

/// One turn of a conversation.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
    /// What else a template may read, such as `reasoning_content` or `tool_calls`.
    #[serde(flatten)]
    pub extra: serde_json::Map<String, serde_json::Value>,
}

impl Message {
    /// A turn by `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), extra: serde_json::Map::new() }
    }
}

pub(super) struct ChatTemplate {
    pub(super) source: String,
    pub(super) bos_token: String,
    pub(super) eos_token: String,
}

impl ChatTemplate {
    /// The conversation, and then the start of a reply if one is `prompted`.
    pub(super) fn render(&self, messages: &[Message], prompted: bool) -> Result<String> {
        let failed = |cause: &dyn std::fmt::Display| {
            let advice = if prompted { "; --raw skips the template" } else { "" };
            Error::Invalid(format!("the model's chat template failed: {cause}{advice}"))
        };
        check_size(self.source.len(), MAX_TEMPLATE, "text").map_err(|cause| failed(&cause))?;
        let (count, messages) = (messages.len(), Value::from_serialize(messages));
        let size = Meter::new(usize::MAX, 0).size(&messages).map_err(|error| failed(&error))?;
        let limit = MAX_ADDED_BYTES + 4 * size;
        let passes = size.saturating_mul(PASSES + PASSES_PER_MESSAGE * count);
        let meter = Meter::new(limit, passes.saturating_add(WORK));

        let mut jinja = environment();
        jinja.set_fuel(Some(FUEL + FUEL_PER_MESSAGE * count as u64));
        let (bos_token, eos_token) = (&self.bos_token, &self.eos_token);
        let variables = context! {
            messages, bos_token, eos_token, add_generation_prompt => prompted, tools => (), documents => (),
        };
        // minijinja panics on some faulty templates, such as one that asks for `divisibleby(0)`.
        let render = || rewrite::render(jinja, &self.portable_source(), variables, meter);
        let rendered = catch_unwind(AssertUnwindSafe(render));
        match rendered.map_err(|_| failed(&"the template engine cannot run it"))? {
            Ok(text) if text.len() <= limit => Ok(text),
            Ok(_) => Err(failed(&format!("it writes more than {limit} bytes"))),
            Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                Err(failed(&"it runs for too long"))
            }
            Err(error) => Err(failed(&format!("{:.400}", error.to_string()))),
        }
    }

    /// Python's Jinja reads any line ending as `\n`, and transformers gives it a `generation`
    /// block that only marks text.
    fn portable_source(&self) -> String {
        let mut source = self.source.replace("\r\n", "\n").replace('\r', "\n");
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            for (open, close) in
                [("{% ", " %}"), ("{%- ", " %}"), ("{% ", " -%}"), ("{%- ", " -%}")]
            {
                source = source
                    .replace(&format!("{open}{tag}{close}"), &format!("{open}{plain}{close}"));
            }
        }
        source
    }
}

fn environment<'a>() -> Environment<'a> {
    let invalid = |cause: String| minijinja::Error::new(ErrorKind::InvalidOperation, cause);
    let mut jinja = Environment::new();
    jinja.set_recursion_limit(MAX_RECURSION);
    // Python's Jinja has none of these, and the meter does not know their costs.
    jinja.remove_global("debug");
    jinja.remove_filter("chain");
    jinja.remove_filter("zip");
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(python::method);
    jinja.add_function("raise_exception", move |message: String| Err::<(), _>(invalid(message)));
    jinja.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Utc::now().format(format))
            .map_err(|_| invalid(format!("bad date format {format}")))?;
        Ok(text)
    });
    // Templates ask this of `tools`, and in Python `None` is not iterable.
    jinja.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    // The stock filter escapes HTML.
    jinja.add_filter("tojson", move |value: Value, _layout: Kwargs| {
        serde_json::to_string(&value).map_err(|error| invalid(error.to_string()))
    });
    jinja
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String> {
        let template = ChatTemplate {
            source: source.into(),
            bos_token: "<s>".into(),
            eos_token: "</s>".into(),
        };
        template.render(&[Message::new("user", " a<b ")], true)
    }

    #[test]
    fn templates_may_use_what_transformers_offers() {
        let source = "{{ bos_token }}{% for m in messages %}\r\n  {% generation %}{{ m.content.strip() | tojson }}\
                      {% endgeneration %}{% endfor %}{{ strftime_now('%Y') | length }}\r{{ eos_token }}";
        assert_eq!(render(source).unwrap(), "<s>\"a<b\"4\n</s>");
    }

    #[test]
    fn none_is_not_iterable() {
        let source =
            "{% if tools is iterable %}tools{% endif %}{% if messages is iterable %}ok{% endif %}";
        assert_eq!(render(source).unwrap(), "ok");
    }

    #[test]
    fn a_bad_template_is_stopped_with_the_cause() {
        for (source, cause) in [
            ("{{ raise_exception('no system role') }}", "no system role"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
                "too long",
            ),
            (
                "{% for a in range(999) %}{{ 'x' * 999 }}{{ 'y' * 99 }}{% endfor %}",
                "writes more than",
            ),
            ("{% if %}", "syntax error"),
        ] {
            let error = render(source).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
