//! A vision tower and its projector, as llama.cpp's `mmproj` file holds them. A kind of tower is one
//! [`Tower`] in `towers`.

mod towers;

use serde_json::Value;

use super::keys::Key;
use super::keys::Kind::{Number, Size};
use super::rules::{Names, Place, place_of};
use crate::error::{Result, ensure, error};
use crate::family::modules::{is_stale_buffer, without_movable_prefix};
use crate::family::{Config, Family, Role, View, rope};
use crate::warning::{Warning, warning};

/// The starts of the names of towers' tensors, which are dropped, and those of their projectors'.
const TOWERS: [&str; 4] =
    ["vision_tower.vision_model.", "vision_tower.", "vision_model.", "visual."];
const PROJECTORS: [&str; 3] = ["multi_modal_projector.", "connector.", "embed_vision."];
const LAYERS: [&str; 3] = ["blocks.", "encoder.layers.", "transformer.layers."];
/// Some of llama.cpp's backends take these only in `f32`.
const WIDE: [&str; 4] = ["patch_embd", "position_embd", "patch_merger", "input_projection"];

const SIZES: &[Key] = &[
    Key(Size, "vision.projection_dim", "text_hidden_size"),
    Key(Size, "vision.patch_size", "patch_size"),
    Key(Size, "vision.embedding_length", "hidden_size|embed_dim"),
    Key(Size, "vision.feed_forward_length", "hidden_size|intermediate_size"),
    Key(Size, "vision.block_count", "num_hidden_layers|depth"),
    Key(Size, "vision.attention.head_count", "num_attention_heads|num_heads"),
    Key(Number, "vision.attention.layer_norm_epsilon", "layer_norm_eps|rms_norm_eps"),
];

/// How llama.cpp holds the eyes of a family of transformers.
struct Tower {
    /// Those of the whole model.
    model_types: &'static [&'static str],
    projector: &'static str,
    names: Names,
    /// transformers' defaults, and the published image processor's, as a JSON object.
    defaults: &'static str,
    /// The values that llama.cpp hard-codes, as a JSON object.
    assumes: &'static str,
    keys: &'static [Key],
    /// Adds the keys that are computed, to the second.
    write: fn(&Config, &mut Config) -> Result<()>,
    /// llama.cpp swaps the two matrices of its MLP if they are square, to mend some early files.
    swaps_square_mlps: bool,
}

/// The contents of an `mmproj` file.
pub(crate) struct Eyes {
    /// The keys without their prefix, `clip.`.
    pub keys: Config,
    pub views: Vec<View>,
    /// Whether the file also needs the embedding of the token that ends a row of patches.
    pub breaks_rows: bool,
    pub warning: Option<Warning>,
}

impl Eyes {
    /// `views` are all of a model's, and `processor` has the settings of its image processor.
    pub fn new(config: &Config, processor: &Config, views: &[View]) -> Result<Self> {
        let kind = config.model_type();
        let tower = towers::ALL.iter().find(|tower| tower.model_types.contains(&kind));
        let tower = tower.ok_or_else(|| {
            error!(Unsupported, "no mmproj is written for `{kind}`; llama.cpp's `convert_hf_to_gguf.py --mmproj` may make one")
        })?;
        let settings = tower.settings(config, processor)?;
        let keys = tower.keys(&settings)?;

        let place = |view: &View| Some((place_in_tower(&view.name, &settings)?, view.clone()));
        let layers = keys.size("vision.block_count", None)?;
        let name_of = |(layer, name): &Place| match layer {
            Some(layer) => format!("{name}, in layer {layer} of the vision tower,"),
            None => format!("{name}, in the vision tower,"),
        };
        let placed = views.iter().filter_map(place).collect();
        let views = tower.names.export(placed, &settings, layers, name_of)?;

        let finish = |mut view: View| {
            let is_wide = WIDE.iter().any(|module| view.name.contains(module));
            view.role = if is_wide { Role::Small } else { Role::Linear };
            view.shape = if view.shape.is_empty() { vec![1].into() } else { view.shape };
            let name = view.name.replace("blk.", "v.blk.");
            view.named(name)
        };
        let mut views: Vec<_> = views.into_iter().map(finish).collect();
        let is_square = |view: &View| {
            view.name.ends_with("ffn_up.weight") && view.shape.first() == view.shape.last()
        };
        if tower.swaps_square_mlps && views.iter().any(is_square) {
            views = views.into_iter().map(swap_up_and_down).collect();
        }
        let warning = (tower.projector == "gemma4v").then(|| warning!(EngineNeedsSetting, "use a llama.cpp later than b9222 for pictures: that build gets the scale of Gemma 4's image embeddings wrong, from any mmproj"));
        Ok(Self { keys, views, breaks_rows: tower.projector == "pixtral", warning })
    }
}

impl Tower {
    /// The tower's own settings, over those of the image processor and of the whole model.
    fn settings(&self, config: &Config, processor: &Config) -> Result<Config> {
        let own = config.get("vision_config").as_object().cloned().unwrap_or_default();
        let outer = [
            "scale_factor",
            "spatial_merge_size",
            "mm_tokens_per_image",
            "projector_hidden_act",
            "vision_feature_layer",
        ];
        let of_images =
            ["image_mean", "image_std", "do_normalize", "do_rescale", "rescale_factor", "size"];
        let mut settings = Config::from(own);
        for (from, keys) in [(config, &outer[..]), (processor, &of_images)] {
            let stated = keys.iter().filter(|key| !from.get(key).is_null());
            stated.for_each(|key| settings.set(key, from.get(key).clone()));
        }
        let base = rope::parameters(&settings).remove("rope_theta");
        settings
            .set("rope_theta", base.as_ref().unwrap_or(settings.get("rope_theta")).as_f64().into());
        settings
            .set("text_hidden_size", Family::settings(config).size("hidden_size", None)?.into());
        let mut settings = settings.with_defaults(self.defaults).with_defaults(towers::USUAL);
        let size = |key, other| settings.size(key, settings.size(other, None).ok());
        super::check_depth(size("depth", "num_hidden_layers")?)?;
        let (width, heads) =
            (size("embed_dim", "hidden_size")?, size("num_heads", "num_attention_heads")?);
        ensure!(
            settings.size("head_dim", Some(width / heads))?
                * settings.size("num_key_value_heads", Some(heads))?
                == width,
            Unsupported,
            "llama.cpp's tower needs heads of keys that add up to its width"
        );
        settings.set("head_dim", (width / heads).into());
        match settings.mismatch_with(self.assumes) {
            Some(mismatch) => Err(error!(Unsupported, "llama.cpp's tower {mismatch}")),
            None => Ok(settings),
        }
    }

    fn keys(&self, settings: &Config) -> Result<Config> {
        let mut keys = Config::default();
        keys.set("has_vision_encoder", true.into());
        keys.set("projector_type", self.projector.into());
        for key in SIZES.iter().chain(self.keys) {
            key.read(settings)?.into_iter().for_each(|value| keys.set(key.1, value));
        }
        match settings.get("hidden_act").as_str().unwrap_or_default() {
            "gelu" | "gelu_new" | "gelu_pytorch_tanh" => keys.set("use_gelu", true.into()),
            "silu" => keys.set("use_silu", true.into()),
            "quick_gelu" => {}
            other => return Err(error!(Unsupported, "llama.cpp's tower has no `{other}`")),
        }
        // llama.cpp always divides bytes by 255.
        let factor = settings.get("rescale_factor").as_f64().map_or(1.0, |factor| 255.0 * factor);
        let factor = if settings.get("do_rescale") == false { 255.0 } else { factor };
        for (key, neutral) in [("image_mean", 0.0), ("image_std", 1.0)] {
            let stated = settings.get(key);
            let channel = |channel| match settings.get("do_normalize") == false {
                true => Some(neutral),
                false => stated.get(channel).unwrap_or(stated).as_f64(),
            };
            let channels = (0..3)
                .map(|at| {
                    Some(channel(at).filter(|&value| value != 0.0 || neutral == 0.0)? / factor)
                })
                .collect::<Option<Value>>();
            let misread = || error!(InvalidFile, "the image processor's `{key}` is {stated}");
            keys.set(&format!("vision.{key}"), channels.ok_or_else(misread)?);
        }
        (self.write)(settings, &mut keys)?;
        Ok(keys)
    }
}

/// `None` for a tensor that the eyes do not use.
fn place_in_tower(name: &str, settings: &Config) -> Option<Place> {
    let name = without_movable_prefix(name).replace(".linear.weight", ".weight");
    let of_projector = || PROJECTORS.iter().any(|start| name.starts_with(start)).then_some(&*name);
    let name = TOWERS.iter().find_map(|start| name.strip_prefix(start)).or_else(of_projector)?;
    if let (Some(tap), rest) = place_of(name, &["deepstack_merger_list."]) {
        let layer = settings.get("deepstack_visual_indexes")[tap].as_u64();
        return Some((layer.map(|layer| layer as usize), format!("deepstack.{rest}")));
    }
    // SigLIP's pooling head is stored, and not used.
    (!name.starts_with("head.") && !is_stale_buffer(name)).then(|| place_of(name, &LAYERS))
}

fn swap_up_and_down(view: View) -> View {
    let name = match view.name.contains("ffn_up") {
        true => view.name.replace("ffn_up", "ffn_down"),
        false => view.name.replace("ffn_down", "ffn_up"),
    };
    view.named(name)
}
