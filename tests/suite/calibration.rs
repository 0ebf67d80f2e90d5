//! Calibration, on tiny models.

use microscale::model::{Calibration, Effort, Evaluation, Text, TokenWeights};
use microscale::{Activations, Checkpoint, Format, Layout, Plan, Recipe, Target, WarningCode};
use serde_json::json;

use crate::evaluation::{TEXT, score};
use crate::support::*;

fn calibrated(recipe: impl Into<Recipe>) -> Recipe {
    recipe.into().calibration(Calibration::only_on(Text::new(TEXT)).windows(2))
}

#[test]
fn calibration_beats_rounding_for_every_family_and_format() {
    let logits = Checkpoint::open("fixtures/models/logits.safetensors").unwrap();
    let families = logits.tensors().iter().map(|tensor| tensor.name());
    for (model, &format) in families.zip(Format::ALL.iter().cycle()) {
        let scene = with_tokenizer(model);
        scene.quantize_to(scene.path("rounded"), format).unwrap();
        assert!(scene.quantize(calibrated(format)).unwrap().warnings.concat().contains("rescales"));
        let [rounded, fitted] = ["rounded", "out"].map(|name| score(&scene, name).unwrap().kl);
        assert!(fitted < 0.8 * rounded, "{model} {format}: {fitted} against {rounded}");
    }
}

/// That of the trained model, over calibrations on so many windows.
fn mean_held_out_loss(recipe: &Recipe, windows: [usize; 3]) -> f64 {
    let scene = Scene::copy_of("fixtures/trained/model");
    let [text, held_out] = ["calibration", "held-out"]
        .map(|name| Text::read(format!("fixtures/trained/{name}.txt")).unwrap());
    let evaluation = Evaluation::new(held_out).windows(40);
    let losses = windows.map(|windows| {
        let calibration = Calibration::only_on(text.clone()).windows(windows);
        let out = scene.path(&windows.to_string());
        scene.quantize_to(&out, recipe.clone().calibration(calibration)).unwrap();
        evaluation.run(&scene.open().unwrap(), &Checkpoint::open(out).unwrap()).unwrap().kl
    });
    losses.iter().sum::<f64>() / 3.0
}

/// Rounding loses 0.03, and calibration 0.0075. Without one of its steps it loses 0.0113 (the
/// least-squares fit), 0.0089 (Fisher matrices), 0.0086 (coordinate descent), 0.0082 (smoothing, or
/// the scale search) or 0.0081 (drift correction). The mean of three runs varies by under 0.0001.
#[test]
fn a_trained_model_needs_every_step_of_calibration_on_held_out_text() {
    let loss = mean_held_out_loss(&Recipe::new(Format::MXFP4), [16, 18, 20]);
    assert!(loss < 0.0078, "{loss}");
}

#[test]
fn high_effort_takes_96_windows_and_weighs_their_tokens() {
    let scene = with_tokenizer("llama");
    let calibration = Calibration::only_on(Text::new(&TEXT.repeat(4)));
    let high = calibration.clone().effort(Effort::High);
    let weighted = calibration.clone().token_weights(TokenWeights::ByGradient);
    let loss = |name: &str, calibration: Calibration| {
        let recipe = Recipe::new(Format::MXFP4).calibration(calibration);
        let warnings = scene.quantize_to(scene.path(name), recipe).unwrap().warnings.concat();
        (score(&scene, name).unwrap().kl, warnings)
    };
    let (found, warnings) = loss("high", high);
    assert!(warnings.contains(&format!("of {} tokens", 96 * 512)), "{warnings}");
    assert_eq!(found, loss("weighted", weighted).0);
    assert_ne!(found, loss("normal", calibration).0);
}

/// It loses 0.0302, on so few tokens that a fit could learn them by heart.
#[test]
fn a_fit_to_rounded_inputs_does_not_memorize_their_noise() {
    let recipe = Recipe::new(Format::NVFP4).activations(Activations::Dynamic);
    let loss = mean_held_out_loss(&recipe, [3, 4, 5]);
    assert!(loss < 0.031, "{loss}");
}

#[test]
fn every_layout_holds_the_same_calibrated_model() {
    for model in ["gemma3_text", "phi3", "granitemoe", "qwen2_moe", "gpt_oss"] {
        let scene = fit_for_gguf(model);
        let to = |name, layout| {
            let target = Target::new(scene.path(name)).layout(layout);
            scene.quantize_to(target, calibrated(layers_in(Format::MXFP4))).unwrap();
            score(&scene, name).unwrap().kl
        };
        let expected = to("native", Layout::NATIVE);
        let mut others = vec![("packed", Layout::COMPRESSED_TENSORS), ("mlx", Layout::MLX)];
        // The others have options that llama.cpp lacks.
        others.extend(
            ["gemma3_text", "granitemoe"].contains(&model).then_some(("a.gguf", Layout::GGUF)),
        );
        for (name, layout) in others {
            let found = to(name, layout);
            assert!((found / expected - 1.0).abs() < 1e-3, "{model} {name}: {found}, {expected}");
        }
    }
}

#[test]
fn experts_with_few_tokens_are_counted_and_share_their_factor() {
    let scene = with_tokenizer("mixtral");
    let starved = |name, windows| {
        let calibration = Calibration::only_on(Text::new(&TEXT.repeat(6))).windows(windows);
        let report = scene
            .quantize_to(scene.path(name), Recipe::new(Format::NVFP4).calibration(calibration));
        report.unwrap().warnings.into_iter().find(|warning| warning.contains("experts saw"))
    };
    // Of 1024 tokens, only one of a layer's three experts can have all.
    let warning = starved("out", 2).unwrap();
    assert!(warning.starts_with(['4', '5', '6']) && warning.contains(" of 6 experts"), "{warning}");
    assert_eq!(starved("more", 14), None);
    let [gate, up] = ["0.w1", "2.w3"].map(|name| {
        scene
            .output()
            .tensor(&format!("model.layers.0.block_sparse_moe.experts.{name}.weight"))
            .unwrap()
    });
    assert_eq!(gate.factors(), up.factors());
}

#[test]
fn nvfp4_activations_get_a_scale_that_fused_modules_share() {
    let scene = with_tokenizer("qwen2_moe");
    let recipe = calibrated(Format::NVFP4).activations(Activations::Dynamic);
    scene.quantize(recipe.clone()).unwrap();
    let group = &config_of(&scene.out)["quantization_config"]["config_groups"]["group_0"];
    assert_eq!(group["input_activations"]["dynamic"], "local");
    let tensors = raws_of(&scene.out);
    let scale = |module: &str| {
        let entry =
            tensors.iter().find(|entry| entry.name == format!("{module}input_global_scale"));
        f32::from_le_bytes(entry.unwrap().bytes[..].try_into().unwrap())
    };
    for module in tensors.iter().filter_map(|entry| entry.name.strip_suffix("weight_packed")) {
        // The inputs of these models reach between a tenth and twenty.
        assert!((0.1..20.0).contains(&(2688.0 / scale(module))), "{module}: {}", scale(module));
        for [entry, fused] in [["k_proj", "q_proj"], ["v_proj", "q_proj"], ["up_proj", "gate_proj"]]
        {
            assert_eq!(scale(module), scale(&module.replace(entry, fused)));
        }
    }
    let with_router = scene.quantize_to(scene.path("b"), recipe.set("*.mlp.gate", Format::NVFP4));
    assert_fails(with_router, &["*.mlp.gate", "never sees its inputs"]);
}

#[test]
fn the_head_is_calibrated_whether_it_is_tied_or_not() {
    for (model, head) in [("llama", "model.embed_tokens"), ("mistral", "lm_head")] {
        let scene = with_tokenizer(model);
        let recipe = Recipe::new(Format::MXINT8).set(head, Format::MXFP4);
        scene.quantize_to(scene.path("rounded"), recipe.clone()).unwrap();
        let report = scene.quantize(calibrated(recipe)).unwrap();
        assert_eq!(report.warning_codes, [WarningCode::Rescaled]);
        // A random model suffers far more from its embedding than a trained one, so that stays exact.
        let as_head = |name: &str| {
            let quantized = Checkpoint::open(scene.path(name)).unwrap();
            let values = quantized.array(&format!("{head}.weight")).unwrap();
            let untied = with_tokenizer(model);
            let mut tensors = raws_of(&scene.source);
            tensors.retain(|entry| entry.name != "lm_head.weight");
            tensors.push(in_bf16("lm_head.weight", &values));
            untied.write("model.safetensors", file_of(&tensors));
            untied.edit_config("tie_word_embeddings", json!(false));
            score(&scene, untied.source.to_str().unwrap()).unwrap().kl
        };
        let [rounded, fitted] = ["rounded", "out"].map(as_head);
        assert!(fitted < 0.9 * rounded, "{model}: {fitted} against {rounded}");
        let norms =
            [scene.open().unwrap(), scene.output()].map(|entry| entry.array("model.norm.weight"));
        assert_eq!(norms[0].as_ref().unwrap(), norms[1].as_ref().unwrap());
    }
}

#[test]
fn a_measured_mix_spends_nothing_on_what_has_no_effect_and_can_be_repeated() {
    let scene = Scene::copy_of(LLAMA);
    let mut tensors = raws_of(&scene.source);
    // By its role, the last MLP would be widened first.
    let silenced = "model.layers.1.post_attention_layernorm.weight";
    tensors.iter_mut().find(|entry| entry.name == silenced).unwrap().bytes.fill(0);
    scene.write("model.safetensors", file_of(&tensors));
    let source = scene.open().unwrap();
    let recipe = Recipe::new(Format::MXFP4).target_size(60_000);
    let is_widened = |plan: &Plan<'_>| {
        let last = plan.report().tensors.iter().filter(|entry| entry.name.contains(".1.mlp."));
        last.filter_map(|entry| entry.encoding).any(|encoding| encoding.bits_per_weight() > 5.0)
    };
    assert!(is_widened(&Plan::quantize(&source, scene.path("a.gguf"), recipe.clone()).unwrap()));
    let plan = Plan::quantize(&source, scene.path("a.gguf"), calibrated(recipe)).unwrap();
    assert!(!is_widened(&plan), "{}", plan.report());

    std::fs::write(scene.path("recipe"), plan.recipe().unwrap().to_json()).unwrap();
    on_threads(3, || plan.run().unwrap());
    let again = calibrated(Recipe::read(scene.path("recipe")).unwrap());
    on_threads(1, || scene.quantize_to(scene.path("b.gguf"), again).unwrap());
    let [first, second] = ["a.gguf", "b.gguf"].map(|name| std::fs::read(scene.path(name)).unwrap());
    assert!(first == second);
}

#[test]
fn weights_that_are_fitted_to_rounded_inputs_lose_less_on_them() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(calibrated(Format::MXFP4).activations(Activations::Dynamic)).unwrap();
    scene.quantize_to(scene.path("unaware"), calibrated(Format::MXFP4)).unwrap();
    std::fs::copy(scene.out.join("config.json"), scene.path("unaware/config.json")).unwrap();
    let [aware, unaware] = ["out", "unaware"].map(|name| score(&scene, name).unwrap().kl);
    assert!(aware < 0.97 * unaware, "{aware} against {unaware}");
}

#[test]
#[cfg(feature = "cli")]
fn the_cost_is_told_before_the_work_and_grows_with_the_windows() {
    let scene = Scene::copy_of(LLAMA);
    let source = scene.open().unwrap();
    let estimate = |recipe: Recipe| Plan::quantize(&source, &scene.out, recipe).unwrap().estimate();
    let [few, many] = [1, 400].map(|windows| {
        let calibration = Calibration::self_sampled(0).windows(windows);
        estimate(Recipe::new(Format::MXFP4).calibration(calibration)).unwrap()
    });
    assert!(
        many.memory_bytes > few.memory_bytes + 400 * 512 * 64 * 8
            && estimate(Format::MXFP4.into()).is_none()
    );
    let arguments = ["quantize", "--self-calibrate", "--dry-run"];
    let (status, text) = run(microscale().args(arguments).args([&scene.source, &scene.out]));
    assert!(status == 0 && text.contains("Calibrating takes about"), "{text}");

    // Fitting a size starts by finding the smallest, before it measures anything.
    let arguments = ["quantize", "--self-calibrate", "--target-size", "1kB"];
    let (status, text) = run(microscale().args(arguments).args([&scene.source, &scene.out]));
    assert!(status == 1 && text.starts_with("Calibrating takes about"), "{text}");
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
    let scene = with_tokenizer("mixtral");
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
fn every_third_window_is_sampled_unless_that_is_turned_off() {
    let scene = Scene::copy_of(LLAMA);
    let is_sampled = |name, calibration: Calibration| {
        let recipe = Recipe::new(Format::MXFP4).calibration(calibration.windows(3));
        let mut stages = Vec::new();
        let source = scene.open().unwrap();
        let plan = Plan::quantize(&source, scene.path(name), recipe).unwrap();
        let observe = |progress: microscale::Progress| {
            stages.push(progress.stage);
            std::ops::ControlFlow::Continue(())
        };
        plan.run_with(observe).unwrap();
        stages.contains(&"sampling")
    };
    assert!(is_sampled("mixed", Calibration::on(Text::new(TEXT))));
    assert!(!is_sampled("alone", Calibration::only_on(Text::new(TEXT))));
    scene.edit_config("tie_word_embeddings", json!(false));
    assert!(!is_sampled("headless", Calibration::on(Text::new(TEXT))));
}

#[test]
fn one_repeated_token_is_a_singular_problem_that_still_has_an_answer() {
    let scene = Scene::copy_of(LLAMA);
    let report = scene
        .quantize(
            Recipe::new(Format::MXFP4)
                .calibration(Calibration::only_on(Text::new(&"x".repeat(4200)))),
        )
        .unwrap();
    assert!(report.warnings[0].contains("4096 of 15360") && score(&scene, "out").unwrap().kl < 0.2);
}

#[test]
fn a_model_saved_without_its_prefix_is_the_same_model() {
    let usual = with_tokenizer("qwen3");
    let bare = with_tokenizer("qwen3");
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
    let scene = Scene::copy_of(LLAMA);
    let extra = "model.layers.1.";
    scene.edit_config("num_hidden_layers", json!(1));
    let report = scene.quantize(calibrated(Format::MXFP4)).unwrap();
    for tensor in report.tensors.iter().filter(|tensor| tensor.format.is_some()) {
        assert_eq!(tensor.scale_rule.is_some(), tensor.name.starts_with(extra), "{}", tensor.name);
    }
    assert!(report.warnings.iter().any(|text| text.contains(extra) && text.contains("rounding")));
    let with_inputs = calibrated(Format::NVFP4).activations(Activations::Dynamic);
    let report = scene.quantize_to(scene.path("w4a4"), with_inputs).unwrap();
    let projections = report.tensors.iter().filter(|tensor| tensor.name.contains("_proj"));
    assert!(
        projections
            .into_iter()
            .all(|tensor| tensor.format.is_none() == tensor.name.starts_with(extra))
    );
    let report = scene.quantize_to(scene.path("a.gguf"), Format::MXFP4).unwrap();
    assert!(report.warnings.iter().any(|text| text.contains(extra) && text.contains("leaves out")));
    let names = names_of(&Checkpoint::open(scene.path("a.gguf")).unwrap());
    assert!(names.iter().all(|name| !name.starts_with("blk.1.")));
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
        ("rope_parameters", json!({"rope_type": "dynamic"}), "dynamic"),
        ("is_causal", json!(false), "is_causal"),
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

#[test]
fn low_effort_beats_rounding_in_one_pass_and_gives_input_scales() {
    let scene = Scene::copy_of("fixtures/trained/model");
    let [text, held_out] = ["calibration", "held-out"]
        .map(|name| Text::read(format!("fixtures/trained/{name}.txt")).unwrap());
    let source = scene.open().unwrap();
    let evaluation = Evaluation::new(held_out).windows(8);
    let low = Calibration::on(text).effort(Effort::Low);
    let loss = |name, recipe: Recipe| {
        let mut stages = Vec::new();
        let observe = |progress: microscale::Progress| {
            stages.push(progress.stage);
            std::ops::ControlFlow::Continue(())
        };
        Plan::quantize(&source, scene.path(name), recipe).unwrap().run_with(observe).unwrap();
        assert!(!stages.contains(&"sampling"));
        let candidate = Checkpoint::open(scene.path(name)).unwrap();
        evaluation.run(&source, &candidate).unwrap().kl
    };
    let rounded = loss("rounded", Format::NVFP4.into());
    let recipe = Recipe::new(Format::NVFP4).calibration(low);
    let weighted = loss("low", recipe.clone());
    assert!(weighted < 0.85 * rounded, "{weighted} against {rounded}");
    let with_inputs = loss("inputs", recipe.activations(Activations::Dynamic));
    let rounded =
        evaluation.activations(Activations::Dynamic).run_formats(&source, &[Format::NVFP4]);
    let rounded = rounded.unwrap()[0].score.kl;
    assert!((weighted..rounded).contains(&with_inputs), "{with_inputs} against {rounded}");
}

#[test]
#[cfg(feature = "cli")]
fn the_binary_tells_how_to_install_the_runner_that_it_lacks() {
    let scene = Scene::copy_of(LLAMA);
    let refused = |flags: &[&str]| {
        let (status, text) =
            run(microscale().arg("quantize").args([&scene.source, &scene.out]).args(flags));
        assert!(status == 1 && text.trim_end().ends_with("pip install '.[torch]'"), "{text}");
    };
    refused(&["--self-calibrate", "--device", "cuda"]);
    scene.edit_config("model_type", json!("gemma"));
    refused(&["--self-calibrate"]);
}
