//! What GPU servers get: the default folder, each GPU's recipe, cache scales, and the vendors'
//! layouts. `scripts/run sweep` checks the claims in the servers' own code.

use microscale::GpuSupport::{AsDeclared, Emulated, RoundedInputs, Unsupported, WideInputs};
use microscale::model::{Calibration, Effort, Text};
use microscale::{
    Checkpoint, Format, Fp8Format, Gpu, GpuSupport, KvCache, Layout, Plan, Recipe, Report, Target,
};
use serde_json::json;

use crate::evaluation::{TEXT, score};
use crate::support::*;

const LAYOUTS: [Layout; 3] = [Layout::COMPRESSED_TENSORS, Layout::MODELOPT, Layout::QUARK];

fn briefly(recipe: Recipe) -> Recipe {
    recipe.calibration(Calibration::only_on(Text::new(TEXT)).windows(2))
}

/// On Hopper, Blackwell and MI355.
fn in_vllm(report: &Report) -> Vec<GpuSupport> {
    let vllm = report.engines.iter().find(|engine| engine.name == "vLLM").unwrap();
    vllm.gpus.values().copied().collect()
}

/// The formats of the weights whose names hold `part`.
fn formats_of(report: &Report, part: &str) -> Vec<String> {
    let weights = report.tensors.iter().filter(|tensor| tensor.name.contains(part));
    let mut formats: Vec<_> =
        weights.filter_map(|tensor| Some(tensor.encoding?.to_string())).collect();
    formats.sort();
    formats.dedup();
    formats
}

#[test]
fn the_default_folder_runs_as_declared_wherever_it_loads() {
    for (model, experts) in [("llama", &[][..]), ("qwen3_moe", &["mxfp4"])] {
        let report = with_tokenizer(model).quantize(Recipe::default()).unwrap();
        assert_eq!(formats_of(&report, "self_attn"), ["nvfp4"]);
        assert_eq!(formats_of(&report, "experts"), experts);
        assert_eq!(report.loaded_by[..2], ["transformers", "vLLM"]);
        assert_eq!(in_vllm(&report), [AsDeclared, AsDeclared, Unsupported]);
        assert!(
            report.to_string().contains("as declared on Hopper, Blackwell; does not load on MI355")
        );
    }
}

#[test]
fn mxfp4_comes_with_the_switch_that_keeps_inputs_wide() {
    let report = Scene::copy_of(LLAMA).quantize(Format::MXFP4).unwrap();
    assert_eq!(in_vllm(&report), [AsDeclared, RoundedInputs, RoundedInputs]);
    assert!(report.engines[1].command.ends_with("--quantization-config.linear.activation null"));
}

#[test]
fn tensor_parallelism_is_limited_where_it_would_cut_a_block() {
    let down = "model.layers.0.mlp.down_proj.weight";
    for (inputs, recipe, most) in [
        (256, Recipe::new(Format::MXFP4), None),
        (192, Recipe::new(Format::MXFP4), Some(2)),
        (192, Recipe::new(Format::NVFP4), Some(4)),
        (128, Recipe::new(Fp8Format::Block), Some(1)),
        (96, Recipe::new(Fp8Format::PerChannel), None),
    ] {
        let scene = Scene::model(llama_config(), &[dense(down, &[128, inputs])]);
        assert_eq!(scene.quantize(recipe).unwrap().max_tensor_parallelism, most, "{inputs}");
    }
}

#[test]
fn each_gpu_gets_what_it_multiplies() {
    for (gpu, experts, layout, support) in [
        (Gpu::Hopper, "fp8", Layout::COMPRESSED_TENSORS, [AsDeclared; 3]),
        (Gpu::Blackwell, "nvfp4", Layout::COMPRESSED_TENSORS, [WideInputs, AsDeclared, Emulated]),
        (Gpu::Mi355, "mxfp4", Layout::QUARK, [WideInputs, AsDeclared, AsDeclared]),
    ] {
        let scene = with_tokenizer("qwen3_moe");
        let report = scene.quantize(briefly(Recipe::default().gpu(gpu))).unwrap();
        assert_eq!(
            [formats_of(&report, "self_attn"), formats_of(&report, "experts")],
            [["fp8"], [experts]]
        );
        assert_eq!((report.layout, in_vllm(&report)), (layout, support.into()));
        assert_eq!(report.next_command.ends_with("--kv-cache-dtype fp8"), gpu != Gpu::Hopper);
    }
}

#[cfg(feature = "cli")]
#[test]
fn the_printed_flags_give_the_same_bytes_as_the_gpus_name() {
    let scene = Scene::copy_of(LLAMA);
    for gpu in ["hopper", "blackwell", "mi355"] {
        let run = |name: &str, flags: Vec<String>| {
            let mut command = microscale();
            command.arg("quantize").args([&scene.source, &scene.path(name)]).args(flags);
            command.args((gpu != "hopper").then_some("--windows=1"));
            let report = command.args(["--force", "--json"]).output().unwrap();
            assert!(report.status.success(), "{report:?}");
            serde_json::from_slice::<serde_json::Value>(&report.stdout).unwrap()
        };
        let report = run("named", vec![format!("--gpu={gpu}")]);
        run("spelled", shlex::split(report["gpu_flags"].as_str().unwrap()).unwrap());
        assert_eq!(without_card(&scene.path("named")), without_card(&scene.path("spelled")));
    }
}

#[cfg(feature = "cli")]
#[test]
fn an_effort_or_windows_make_hopper_calibrate() {
    let scene = Scene::copy_of(LLAMA);
    for (flag, calibrated) in [("--force", false), ("--effort=low", true), ("--windows=1", true)] {
        let mut command = microscale();
        command.arg("quantize").args([&scene.source, &scene.path(&flag[2..])]);
        let report = command.args(["--gpu=hopper", "--json", flag]).output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&report.stdout).unwrap();
        assert_eq!(report["calibrated"], calibrated, "{flag}");
    }
}

#[test]
fn a_mix_for_a_gpu_has_only_what_runs_there_as_declared() {
    for (gpu, narrowest) in
        [(Gpu::Hopper, "nvfp4"), (Gpu::Blackwell, "nvfp4"), (Gpu::Mi355, "mxfp4")]
    {
        let scene = Scene::copy_of(LLAMA);
        let bits = scene.quantize_to(scene.path("plain"), Format::NVFP4).unwrap().bits_per_weight;
        let report = scene.quantize(briefly(Recipe::default().gpu(gpu).bits(bits + 1.0))).unwrap();
        assert_eq!(formats_of(&report, "layers"), ["fp8", narrowest]);
        assert_eq!(in_vllm(&report)[gpu as usize], AsDeclared);
    }
}

#[test]
fn a_gpu_or_a_cache_is_refused_where_it_cannot_be_served() {
    let scene = Scene::copy_of(LLAMA);
    let gguf = scene.path("a.gguf");
    assert_fails(scene.quantize_to(&gguf, Recipe::default().gpu(Gpu::Hopper)), &["GPU", "gguf"]);
    let cached = || Recipe::new(Format::MXFP4).kv_cache(KvCache::Fp8);
    assert_fails(scene.quantize(cached()), &["cache", "calibrat"]);
    assert_fails(scene.quantize_to(&gguf, briefly(cached())), &["cache", "gguf"]);
}

#[test]
fn options_that_do_not_suit_the_gpu_get_a_warning() {
    let recipe = briefly(Recipe::new(Format::NVFP4).gpu(Gpu::Mi355));
    let warnings = Scene::copy_of(LLAMA).quantize(recipe).unwrap().warnings.concat();
    assert!(warnings.contains("as declared on MI355"), "{warnings}");
}

#[test]
fn evaluation_rounds_the_cache_under_the_scales_that_are_stored() {
    let scene = Scene::copy_of(LLAMA);
    let calibration = Calibration::only_on(Text::new(TEXT)).windows(2).effort(Effort::Low);
    let recipe = Recipe::new(Format::MXFP6_E2M3).calibration(calibration);
    scene.quantize_to(scene.path("wide"), recipe.clone()).unwrap();
    scene.quantize(recipe.kv_cache(KvCache::Fp8)).unwrap();
    let [wide, narrow] = ["wide", "out"].map(|name| score(&scene, name).unwrap().kl);
    assert!(wide < narrow && narrow < 3.0 * wide, "{wide} and {narrow}");

    let mut tensors = raws_of(&scene.out);
    for scale in tensors.iter_mut().filter(|tensor| tensor.name.ends_with(".v_scale")) {
        let small = f32::from_le_bytes(scale.bytes[..].try_into().unwrap()) / 100.0;
        scale.bytes = small.to_le_bytes().into();
    }
    std::fs::write(scene.out.join("model.safetensors"), file_of(&tensors)).unwrap();
    assert!(score(&scene, "out").unwrap().kl > 10.0 * narrow);
}

#[test]
fn calibration_lowers_the_loss_of_fp8() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize_to(scene.path("rounded"), Recipe::new(Fp8Format::PerChannel)).unwrap();
    scene.quantize(briefly(Recipe::new(Fp8Format::PerChannel))).unwrap();
    let [rounded, fitted] = ["rounded", "out"].map(|name| score(&scene, name).unwrap().kl);
    assert!(fitted < 0.85 * rounded, "{fitted} against {rounded}");
}

#[test]
fn convert_carries_a_mix_and_all_its_scales_between_the_three_layouts() {
    let scene = with_tokenizer("qwen3_moe");
    scene.quantize(briefly(Recipe::default().gpu(Gpu::Blackwell))).unwrap();
    let mut last = scene.out.clone();
    for layout in LAYOUTS.into_iter().rev() {
        let next = scene.path(&layout.to_string());
        let source = Checkpoint::open(last).unwrap();
        let report =
            Plan::relayout(&source, Target::new(&next).layout(layout)).unwrap().run().unwrap();
        assert!(!report.warnings.concat().contains("drops"), "{report}");
        last = next;
    }
    assert_eq!(config_of(&last), config_of(&scene.out));
    let sorted = |folder| {
        let mut tensors = raws_of(folder);
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        tensors
    };
    let [before, after] = [&scene.out, &last].map(|folder| sorted(folder));
    assert_eq!(before.len(), after.len());
    for (before, after) in before.iter().zip(&after) {
        assert_eq!((&before.name, &before.shape), (&after.name, &after.shape));
        if before.name.ends_with("global_scale") {
            // It has been inverted twice.
            let [a, b] =
                [before, after].map(|scale| bytemuck::pod_read_unaligned::<u32>(&scale.bytes));
            assert!(a.abs_diff(b) <= 1, "{}", before.name);
        } else {
            assert_eq!(before.bytes, after.bytes, "{}", before.name);
        }
    }
}

#[test]
fn modelopt_has_its_own_config_for_tensorrt_llm() {
    let scene = Scene::copy_of(LLAMA);
    let target = Target::new(&scene.out).layout(Layout::MODELOPT);
    scene.quantize_to(target, briefly(Recipe::default().gpu(Gpu::Blackwell))).unwrap();
    let own = &contents(&scene.out)["hf_quant_config.json"];
    let own = &serde_json::from_slice::<serde_json::Value>(own).unwrap()["quantization"];
    assert_eq!([&own["quant_algo"], &own["kv_cache_quant_algo"]], ["MIXED_PRECISION", "FP8"]);
    assert_eq!(
        own["quantized_layers"]["model.layers.0.mlp.up_proj"],
        json!({"quant_algo": "NVFP4", "group_size": 16})
    );
}
