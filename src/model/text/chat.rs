//! Rendering a conversation as transformers does.

use minijinja::{Environment, ErrorKind, Value};
use serde_json::value::RawValue;
use serde_json::{Map, json};

use crate::checkpoint::{
    DEFAULT_TEMPLATE, TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE, chat_templates, read_config,
};
use crate::error::{Locate, Result, ensure, error};
use crate::family::Config;
use crate::model::weights::Weights;

/// Far more instructions than any conversation takes, so that a template cannot run for ever.
const FUEL: u64 = 10_000_000;
/// The name of the template for conversations with tools, where a model has one.
const FOR_TOOLS: &str = "tool_use";
const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];

pub(super) struct Template {
    environment: Environment<'static>,
    /// What every conversation is rendered with.
    variables: Map<String, serde_json::Value>,
}

impl Template {
    pub fn of(model: &Weights<'_>) -> Result<Self> {
        let folder = model.checkpoint.folder().filter(|_| !model.is_gguf);
        let settings = match folder {
            Some(folder) => read_config(&folder.join(TOKENIZER_SETTINGS_FILE))?.unwrap_or_default(),
            None => {
                Config::default().with_defaults(model.file(TOKENIZER_SETTINGS_FILE).unwrap_or("{}"))
            }
        };
        let mut sources = chat_templates(folder, &settings)?;
        sources
            .extend(model.file(TEMPLATE_FILE).map(|text| (DEFAULT_TEMPLATE.into(), text.into())));
        sources.retain(|name, _| [DEFAULT_TEMPLATE, FOR_TOOLS].contains(&&**name));
        ensure!(
            sources.contains_key(DEFAULT_TEMPLATE),
            Unsupported,
            "has `messages`, but {} has no chat template; give it `text`",
            model.checkpoint.path().display()
        );

        let mut environment = environment();
        for (name, source) in sources {
            let added = environment.add_template_owned(name, without_generation_tags(&source));
            let malformed = |cause| error!(InvalidFile, "its chat template is malformed: {cause}");
            added.map_err(malformed).in_file(model.checkpoint.path())?;
        }
        let special = |key: &str| {
            let stated = settings.get(key);
            Some((key.to_owned(), stated.get("content").unwrap_or(stated).as_str()?.into()))
        };
        let mut variables: Map<_, _> = SPECIAL_TOKENS.into_iter().filter_map(special).collect();
        variables.insert("add_generation_prompt".into(), false.into());
        Ok(Self { environment, variables })
    }

    pub fn render(&self, messages: &RawValue, tools: Option<&RawValue>) -> Result<String> {
        let (messages, tools) = (json!(messages), json!(tools));
        let is_turn = |turn: &serde_json::Value| turn["role"].is_string();
        ensure!(
            messages.as_array().is_some_and(|turns| turns.iter().all(is_turn)),
            InvalidFile,
            "`messages` must be a list of objects, each with a `role`"
        );
        let for_tools = self.environment.get_template(FOR_TOOLS).ok().filter(|_| !tools.is_null());
        let template =
            for_tools.map_or_else(|| self.environment.get_template(DEFAULT_TEMPLATE), Ok);
        let mut variables = self.variables.clone();
        variables.extend([("messages".into(), messages), ("tools".into(), tools)]);
        let rendered = template.and_then(|own| own.render(minijinja::value::Serde(&variables)));
        rendered.map_err(|cause| error!(InvalidFile, "the model's chat template fails: {cause}"))
    }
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
    environment
}

/// Always the same day, so that the same command gives the same bytes.
fn fixed_date(format: &str) -> String {
    let fields = [("%Y", "2025"), ("%m", "01"), ("%d", "15"), ("%b", "Jan"), ("%B", "January")];
    fields.into_iter().fold(format.to_owned(), |text, (field, value)| text.replace(field, value))
}

/// With Python's spaces, and without Jinja's escapes for HTML.
fn to_json(value: &Value, options: minijinja::value::Kwargs) -> Result<String, minijinja::Error> {
    let indent = options.get::<Option<u8>>("indent")?;
    let indented = format!("{:#}", json!(value));
    // A line break is never within a string, and a line is indented by two spaces a level.
    let lines = indented.lines().map(|line| {
        let content = line.trim_start();
        match indent {
            Some(indent) => {
                let level = (line.len() - content.len()) / 2;
                format!("{}{content}\n", " ".repeat(level * usize::from(indent)))
            }
            None if content.ends_with(',') => format!("{content} "),
            None => content.to_owned(),
        }
    });
    Ok(lines.collect::<String>().trim_end().to_owned())
}

/// transformers' own tag marks the answers for training, and renders what it holds.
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
