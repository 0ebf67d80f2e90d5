//! Evaluation and calibration, on tiny models.

use std::collections::BTreeMap;

use microscale::model::{Calibration, Evaluation, Score, Text};
use microscale::{Checkpoint, Format, Layout, Recipe, Result, Target};
use serde_json::json;

use crate::support::*;

const TEXT: &str = include_str!("../../fixtures/text.txt");

fn score(reference: &Scene, candidate: &str) -> Result<Score> {
    Evaluation::new(Text::new(TEXT))
        .windows(2)
        .run(&reference.open()?, &Checkpoint::open(reference.path(candidate))?)
}

fn calibrated(recipe: impl Into<Recipe>) -> Recipe {
    recipe.into().calibration(Calibration::on(Text::new(TEXT)).windows(2))
}

#[test]
fn a_model_scores_perfectly_against_itself() {
    let score = score(&Scene::copy_of(LLAMA), "the sourcé").unwrap();
    assert_eq!(
        (score.kl, score.top1, score.ppl, score.predictions),
        (0.0, 1.0, score.ppl_original, 1022)
    );
}

#[test]
fn scores_are_those_of_transformers() {
    let [reference, candidate] =
        [LLAMA, "fixtures/layouts/ct-mxfp4/model"].map(|path| Checkpoint::open(path).unwrap());
    let found =
        json!(Evaluation::new(Text::new(TEXT)).windows(2).run(&reference, &candidate).unwrap());
    let expected = include_str!("../../fixtures/models/scores.json");
    let expected: BTreeMap<String, f64> = serde_json::from_str(expected).unwrap();
    assert_eq!(expected.len(), 4);
    for (name, expected) in expected {
        let found = found[&name].as_f64().unwrap();
        assert!((found / expected - 1.0).abs() < 1e-4, "{name} is {found}, not {expected}");
    }
}

#[test]
fn calibration_beats_rounding_for_every_format_and_architecture() {
    let models = ["llama", "qwen2", "qwen3", "mistral"].into_iter().cycle();
    for (model, &format) in models.zip(Format::ALL) {
        let scene = with_tokenizer(model);
        scene.quantize_to(scene.path("rounded"), format).unwrap();
        assert!(scene.quantize(calibrated(format)).unwrap().warnings[0].contains("rescaled"));
        let [rounded, fitted] = ["rounded", "out"].map(|name| score(&scene, name).unwrap().kl);
        assert!(fitted < 0.8 * rounded, "{model} {format}: {fitted} against {rounded}");
    }
}

#[test]
fn calibration_leaves_kept_tensors_alone_and_shares_factors() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(calibrated(Recipe::new(Format::NVFP4).keep("*.0.mlp.up_proj"))).unwrap();
    for name in [UP, "model.layers.0.post_attention_layernorm.weight"] {
        assert_eq!(scene.output().array(name).unwrap(), scene.open().unwrap().array(name).unwrap());
    }
    let [q, v] = ["q", "v"].map(|name| {
        scene.output().tensor(&format!("model.layers.1.self_attn.{name}_proj.weight")).unwrap()
    });
    assert_eq!(q.factors(), v.factors());
}

#[test]
fn self_calibration_depends_on_its_seed_and_not_on_threads() {
    let scene = Scene::copy_of(LLAMA);
    let [first, again, other] = [(1, 5), (3, 5), (1, 6)].map(|(threads, seed)| {
        let target = Target::new(scene.path(&format!("{threads}-{seed}"))).layout(Layout::MLX);
        let recipe =
            Recipe::new(Format::MXFP4).calibration(Calibration::self_sampled(seed).windows(1));
        on_threads(threads, || scene.quantize_to(target.clone(), recipe).unwrap());
        contents(target.path())
    });
    assert!(first == again && first != other);
}

#[test]
fn one_repeated_token_is_a_singular_problem_that_still_has_an_answer() {
    let scene = Scene::copy_of(LLAMA);
    let report = scene
        .quantize(
            Recipe::new(Format::MXFP4).calibration(Calibration::on(Text::new(&"x".repeat(600)))),
        )
        .unwrap();
    assert!(report.warnings[0].contains("512 of 8192") && score(&scene, "out").unwrap().kl < 0.2);
}

#[test]
fn text_from_windows_gives_the_same_score() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("text.txt", format!("\u{FEFF}{}", TEXT.replace('\n', "\r\n")));
    let (model, text) = (scene.open().unwrap(), Text::read(scene.source.join("text.txt")).unwrap());
    assert_eq!(
        Evaluation::new(text).windows(2).run(&model, &model).unwrap(),
        score(&scene, "the sourcé").unwrap()
    );
    assert_fails(
        Evaluation::new(Text::new("xyz")).run(&model, &model),
        &["has 3 tokens", "needs 4096"],
    );
}

#[test]
fn a_model_saved_without_its_prefix_is_the_same_model() {
    let (usual, bare) = (with_tokenizer("qwen3"), with_tokenizer("qwen3"));
    let mut tensors = raws_of(&usual.source);
    tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("model.", ""));
    bare.write("model.safetensors", file_of(&tensors));
    for (name, layout) in [("a.gguf", Layout::GGUF), ("mlx", Layout::MLX)] {
        let [first, second] = [&usual, &bare].map(|scene| {
            let target = Target::new(scene.path(name)).layout(layout);
            scene.quantize_to(target, calibrated(Format::MXFP4)).unwrap();
            Checkpoint::open(scene.path(name)).unwrap()
        });
        assert_eq!(names_of(&first), names_of(&second));
        assert_eq!(microscale::compare(&first, &second).unwrap().error.max_error(), 0.0);
    }
    assert_eq!(score(&bare, "mlx").unwrap(), score(&usual, "mlx").unwrap());
}

#[test]
fn a_layer_that_the_model_never_runs_is_rounded_or_left_out() {
    let (scene, extra) = (Scene::copy_of(LLAMA), "model.layers.1.");
    scene.edit_config("num_hidden_layers", json!(1));
    let report = scene.quantize(calibrated(Format::MXFP4)).unwrap();
    for tensor in report.tensors.iter().filter(|tensor| tensor.format.is_some()) {
        assert_eq!(tensor.scale_rule.is_some(), tensor.name.starts_with(extra), "{}", tensor.name);
    }
    assert!(report.warnings.iter().any(|text| text.contains(extra) && text.contains("rounding")));
    let report = scene.quantize_to(scene.path("a.gguf"), Format::MXFP4).unwrap();
    assert!(report.warnings.iter().any(|text| text.contains(extra) && text.contains("leaves out")));
    let names = names_of(&Checkpoint::open(scene.path("a.gguf")).unwrap());
    assert!(names.iter().all(|name| !name.starts_with("blk.1.")));
}

#[test]
fn a_malformed_tokenizer_is_an_error_and_no_panic() {
    let scene = Scene::copy_of(LLAMA);
    let whole = include_str!("../../fixtures/models/llama/tokenizer.json");
    let mut damaged: serde_json::Value = serde_json::from_str(whole).unwrap();
    damaged["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": null});
    for text in [&whole[..whole.find("\"decoder\"").unwrap() + 20], &damaged.to_string()] {
        scene.write("tokenizer.json", text);
        let arguments = ["quantize", "--calibrate", "fixtures/text.txt"];
        let (status, text) = run(microscale().args(arguments).args([&scene.source, &scene.out]));
        assert!(
            status == 1 && text.lines().count() == 1 && text.contains("tokenizer.json"),
            "{text}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn too_little_memory_is_an_error() {
    let scene = Scene::copy_of(LLAMA);
    let mut limited =
        in_shell("ulimit -v 1000000", "quantize --threads 1 --self-calibrate --windows 4096");
    let (status, text) = run(limited.args([&scene.source, &scene.out]));
    assert!(status == 1 && text.contains("not enough memory"), "{text}");
    assert!(scene.neighbours().is_empty());
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let options = [
        ("model_type", json!("gemma"), "gemma"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("rope_parameters", json!({"rope_type": "yarn"}), "yarn"),
        ("rms_norm_eps", json!(-1e-5), "rms_norm_eps"),
        ("rms_norm_eps", json!("small"), "rms_norm_eps"),
        ("rope_parameters", json!({"rope_theta": "1e4"}), "rope_theta"),
        ("num_hidden_layers", json!(3), "model.layers.2"),
    ];
    for (key, value, word) in options {
        let scene = Scene::copy_of(LLAMA);
        scene.edit_config(key, value);
        assert_fails(scene.quantize(calibrated(Format::MXFP4)), &[word]);
        assert!(scene.neighbours().is_empty());
    }
}
