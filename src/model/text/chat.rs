//! Rendering a conversation through the model's Jinja chat template, as transformers'
//! `apply_chat_template` does. Used for evaluation and calibration records that have `messages`, and for
//! the prompts that a model answers.

use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value};
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json, json};

use crate::error::{Locate, Result, ensure, error};
use crate::family::is_off;
use crate::model::reader::Reader;
use crate::tokenizer::chat_templates::{
    DEFAULT_TEMPLATE, TEMPLATE_FILE, TEMPLATE_KEY, stated_templates, templates_in,
};

/// Far more instructions than any conversation takes, so that a template cannot run for ever.
const FUEL: u64 = 10_000_000;
/// The name of the template for conversations with tools, where a model has one.
const FOR_TOOLS: &str = "tool_use";
const SPECIAL_TOKENS: [&str; 4] = ["bos", "eos", "unk", "pad"];
/// The variables by which templates turn thinking on or off.
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
/// A test message whose words no template contains.
const PROBE: &str = "Does this come through";

/// What a conversation is rendered for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Reading,
    Prompt,
}

/// A model's compiled chat templates: the default one, and the one for tools if there is one.
pub(in crate::model) struct Template {
    environment: Environment<'static>,
    /// The template variables that all conversations share, such as `bos_token`.
    variables: Map<String, Json>,
    /// Whether the template ignores a string `content`, as some multimodal models' templates do.
    needs_parts: bool,
}

impl Template {
    /// Loads the model's chat template. `None` if it has none.
    pub fn of(model: &Reader) -> Result<Option<Self>> {
        let settings = model.tokenizer_settings()?;
        let mut sources = match model.checkpoint.template_folder().filter(|_| !model.is_gguf) {
            Some(folder) => templates_in(folder)?,
            None => stated_templates(settings.get(TEMPLATE_KEY)).collect(),
        };
        sources
            .extend(model.file(TEMPLATE_FILE).map(|text| (DEFAULT_TEMPLATE.into(), text.into())));
        sources.retain(|name, _| [DEFAULT_TEMPLATE, FOR_TOOLS].contains(&&**name));
        if !sources.contains_key(DEFAULT_TEMPLATE) {
            return Ok(None);
        }

        let mut environment = environment();
        for (name, source) in sources {
            let added = environment.add_template_owned(name, without_generation_tags(&source));
            let malformed = |cause| error!(InvalidFile, "the chat template is malformed: {cause}");
            added.map_err(malformed).in_file(model.checkpoint.path())?;
        }
        let special = |part| Some((format!("{part}_token"), settings.special_token(part)?.into()));
        let mut variables: Map<_, _> = SPECIAL_TOKENS.into_iter().filter_map(special).collect();
        variables.insert("add_generation_prompt".into(), false.into());
        variables.extend(["documents", "tools"].map(|name| (name.into(), Json::Null)));
        let mut template = Self { environment, variables, needs_parts: false };
        template.needs_parts =
            !template.renders_probe(PROBE.into()) && template.renders_probe(as_parts(PROBE));
        Ok(Some(template))
    }

    /// The text of a conversation. As a `Prompt`, it loses the assistant's last turns.
    pub(super) fn render(
        &self,
        messages: &RawValue,
        tools: Option<&RawValue>,
        purpose: Purpose,
    ) -> Result<String> {
        let mut turns = objects("messages", messages)?;
        for turn in &mut turns {
            let has_role = turn.get("role").is_some_and(Json::is_string);
            ensure!(has_role, InvalidFile, "every turn in `messages` needs a `role`");
            if let Some(key) = misplaced_text_key(turn) {
                return Err(error!(
                    InvalidFile,
                    "a turn has `{key}` but no text in `content`, where chat templates read it"
                ));
            }
            if let Some(content) = turn.get_mut("content") {
                self.adapt_content(content);
            }
        }
        let tools = tools.map(|tools| objects("tools", tools)).transpose()?;
        let is_prompt = purpose == Purpose::Prompt;
        while turns.pop_if(|turn| is_prompt && turn["role"] == "assistant").is_some() {}
        ensure!(!is_prompt || !turns.is_empty(), InvalidFile, "has no turn to answer");
        self.apply(json!({"messages": turns, "tools": tools, "add_generation_prompt": is_prompt}))
    }

    /// The prompt for an answer to one question. Unless told, the model thinks as is its default.
    pub fn ask(
        &self,
        system: Option<&str>,
        question: &str,
        thinks: Option<bool>,
    ) -> Result<String> {
        let turn = |(role, text): (&str, &str)| {
            let mut content = text.into();
            self.adapt_content(&mut content);
            json!({"role": role, "content": content})
        };
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", question)]);
        let mut variables =
            json!({"messages": Json::from_iter(turns.map(turn)), "add_generation_prompt": true});
        if let Some(thinks) = thinks {
            THINKING_SWITCHES.into_iter().for_each(|switch| variables[switch] = thinks.into());
        }
        self.apply(variables)
    }

    /// Converts a turn's content to the form that the template reads: a string, or a list of parts.
    fn adapt_content(&self, content: &mut Json) {
        match content {
            Json::String(text) if self.needs_parts => *content = as_parts(text),
            Json::Array(parts) if !self.needs_parts => {
                let texts: Vec<_> = parts.iter().filter_map(|part| part["text"].as_str()).collect();
                *content = texts.join("\n").into();
            }
            _ => {}
        }
    }

    /// Whether the [`PROBE`] in a user's `content` appears in the rendered text.
    fn renders_probe(&self, content: Json) -> bool {
        let rendered = self.apply(json!({"messages": [{"role": "user", "content": content}]}));
        rendered.is_ok_and(|text| text.contains(PROBE))
    }

    fn apply(&self, given: Json) -> Result<String> {
        let for_tools =
            self.environment.get_template(FOR_TOOLS).ok().filter(|_| !given["tools"].is_null());
        let template =
            for_tools.map_or_else(|| self.environment.get_template(DEFAULT_TEMPLATE), Ok);
        let mut variables = self.variables.clone();
        variables.extend(given.as_object().cloned().unwrap_or_default());
        let rendered =
            template.and_then(|template| template.render(minijinja::value::Serde(&variables)));
        rendered.map_err(|cause| error!(InvalidFile, "the model's chat template fails: {cause}"))
    }
}

/// The key under which a turn, or a text part of it, has text that belongs in `content`.
fn misplaced_text_key(turn: &Map<String, Json>) -> Option<&String> {
    let is_set = |key| turn.get(key).is_some_and(|value| !is_off(value));
    let parts = turn.get("content").and_then(Json::as_array).into_iter().flatten();
    let mut bare_parts = parts.filter(|part| part["type"] == "text" && !part["text"].is_string());
    let is_bare = !["content", "tool_calls", "function_call"].into_iter().any(is_set);
    let mut keys = if is_bare { turn } else { bare_parts.next()?.as_object()? }.iter();
    let known = ["role", "type", "name", "id", "tool_call_id", "reasoning_content", "thinking"];
    keys.find(|(key, value)| !known.contains(&key.as_str()) && !is_off(value) && !value.is_number())
        .map(|(key, _)| key)
}

/// Parses a list of objects, which tabular data sets may hold as a string of JSON.
fn objects(key: &str, raw: &RawValue) -> Result<Vec<Map<String, Json>>> {
    let quoted = serde_json::from_str::<String>(raw.get());
    serde_json::from_str(quoted.as_deref().unwrap_or(raw.get()))
        .map_err(|cause| error!(InvalidFile, "`{key}` is not a list of objects: {cause}"))
}

fn as_parts(text: &str) -> Json {
    json!([{"type": "text", "text": text}])
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax =
        minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", fixed_date);
    environment.add_filter("tojson", to_json);
    // These two tests accept what they do in Python's Jinja.
    environment.add_test("sequence", |value: Value| {
        [ValueKind::String, ValueKind::Seq, ValueKind::Map].contains(&value.kind())
    });
    environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    environment
}

/// `strftime_now` with a fixed date, so that the same command gives the same bytes.
fn fixed_date(format: &str) -> String {
    let fields = [("%Y", "2025"), ("%m", "01"), ("%d", "15"), ("%b", "Jan"), ("%B", "January")];
    fields.into_iter().fold(format.to_owned(), |text, (field, value)| text.replace(field, value))
}

/// The `tojson` filter, which matches Python's `json.dumps` and so does not escape HTML.
fn to_json(value: &Value, options: minijinja::value::Kwargs) -> Result<String, minijinja::Error> {
    let indent = options.get::<Option<u8>>("indent")?;
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let mut json = json!(value);
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let separators = match separators.as_deref() {
        Some([item, key]) => [&**item, key],
        _ => [if indent.is_some() { "," } else { ", " }, ": "],
    };
    let text = dump(&json, separators, indent, 0);
    if !is_ascii {
        return Ok(text);
    }
    let escape = |unit| match u8::try_from(unit) {
        Ok(ascii @ ..0x7F) => char::from(ascii).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escape).collect())
}

fn dump(
    json: &Json,
    separators @ [comma, colon]: [&str; 2],
    indent: Option<u8>,
    level: usize,
) -> String {
    let inner = |json| dump(json, separators, indent, level + 1);
    let (open, items, close): (_, Vec<_>, _) = match json {
        Json::Array(items) if !items.is_empty() => ('[', items.iter().map(inner).collect(), ']'),
        Json::Object(keys) if !keys.is_empty() => (
            '{',
            keys.iter()
                .map(|(key, value)| format!("{}{colon}{}", json!(key), inner(value)))
                .collect(),
            '}',
        ),
        _ => return json.to_string(),
    };
    let [outer, inner] = [level, level + 1].map(|level| {
        indent.map_or(String::new(), |indent| {
            format!("\n{}", " ".repeat(level * usize::from(indent)))
        })
    });
    format!("{open}{inner}{}{outer}{close}", items.join(&format!("{comma}{inner}")))
}

/// Turns transformers' `{% generation %}` tags into plain `with` blocks. They only mark the answers
/// for training, and render their body unchanged.
fn without_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%").map(str::to_owned).collect::<Vec<_>>();
    for piece in pieces.iter_mut().skip(1) {
        let tag = piece.split("%}").next().unwrap_or_default();
        match tag.trim_matches(|c: char| c.is_whitespace() || "-+".contains(c)) {
            "generation" => *piece = piece.replacen("generation", "with", 1),
            "endgeneration" => *piece = piece.replacen("endgeneration", "endwith", 1),
            _ => {}
        }
    }
    pieces.join("{%")
}
