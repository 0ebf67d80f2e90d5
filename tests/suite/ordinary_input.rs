//! Sources as people really have them.

use std::fs;

use microscale::{Checkpoint, Format, Plan, Quantizer, ScaleRule, Target};
use safetensors::SafeTensors;
use serde_json::json;

use crate::support::*;

#[test]
fn a_stale_file_does_not_shadow_the_index() {
    let scene = Scene::sharded(llama_config(), &[dense(UP, &[4, 64])]);
    scene.write("model.safetensors", file_of(&[dense(UP, &[8, 32])]));
    assert_eq!(scene.open().unwrap().info(UP).unwrap().shape(), [4, 64]);
}

#[test]
fn an_index_whose_shards_are_gone_is_passed_over() {
    let stale = json!({"weight_map": {UP: "model-00001-of-00005.safetensors"}}).to_string();
    let tensors = [dense(UP, &[4, 64]), dense("norm.weight", &[4])];
    for scene in [Scene::model, Scene::sharded].map(|make| make(llama_config(), &tensors)) {
        scene.write("model.safetensors.index.json", &stale);
        scene.quantize(Format::MXFP4).unwrap();
        assert_eq!(names_of(&scene.output()), [UP, "norm.weight"]);
        assert!(contents(&scene.out).keys().all(|name| !name.contains("index")));
    }
}

#[test]
fn weights_keep_the_file_name_that_their_library_opens() {
    let scene = Scene::empty();
    let stem = "diffusion_pytorch_model";
    let weights = file_of(&[dense("to_k.weight", &[4, 64]), dense("to_q.weight", &[4, 64])]);
    scene.write(&format!("{stem}.safetensors"), &weights);
    scene.write(&format!("{stem}.fp16.safetensors"), &weights);
    scene.quantize_to(Target::new(&scene.out).max_shard_size(1), Format::MXFP4).unwrap();
    let ends =
        ["-00001-of-00002.safetensors", "-00002-of-00002.safetensors", ".safetensors.index.json"];
    assert!(without_card(&scene.out).into_keys().eq(ends.map(|end| format!("{stem}{end}"))));
    Plan::dequantize(&scene.output(), scene.path("back"), None).unwrap().run().unwrap();
    assert!(without_card(&scene.path("back")).into_keys().eq([format!("{stem}.safetensors")]));
}

#[cfg(unix)]
#[test]
fn links_are_followed_and_a_dangling_one_is_named() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let scene = Scene::empty();
    let blobs = Scene::copy_of(LLAMA);
    contents(&blobs.source)
        .keys()
        .for_each(|name| symlink(blobs.source.join(name), scene.source.join(name)).unwrap());
    scene.quantize(Format::MXFP4).unwrap();
    let ordinary = blobs.source.join("config.json").metadata().unwrap().permissions().mode();
    for name in contents(&scene.out).keys() {
        assert_eq!(
            scene.out.join(name).symlink_metadata().unwrap().permissions().mode(),
            ordinary,
            "{name}"
        );
    }
    fs::remove_file(blobs.source.join("tokenizer.json")).unwrap();
    assert_fails(
        scene.quantize_to(scene.path("again"), Format::MXFP4),
        &["tokenizer.json", "dangling"],
    );
}

#[test]
fn a_config_keeps_its_keys_whatever_editor_saved_it() {
    let scene = Scene::sharded(json!({}), &[dense(UP, &[4, 64])]);
    let config = "\u{FEFF}{\r\n\t\"z\": [Infinity, -Infinity, NaN, \"NaN\", 1e-05],\r\n\t\"é\": \"\\\"NaN\",\r\n\t\"text_config\": {\"model_type\": \"llama\"}}";
    scene.write("config.json", config);
    let index = fs::read_to_string(scene.source.join("model.safetensors.index.json")).unwrap();
    scene.write("model.safetensors.index.json", format!("\u{FEFF}{index}\r\n"));
    scene.quantize(Format::MXFP4).unwrap();
    let written: String =
        fs::read_to_string(scene.out.join("config.json")).unwrap().split_whitespace().collect();
    let start = r#"{"z":[Infinity,-Infinity,NaN,"NaN",0.00001],"é":"\"NaN","text_config":{"model_type":"llama"},"quant"#;
    assert!(written.starts_with(start), "{written}");
}

#[test]
fn what_is_not_quantized_passes_through_unchanged() {
    let passed = [
        raw("model.output_scale", "F32", &[], [1, 2, 3, 4]),
        raw("empty.weight", "BF16", &[0, 32], []),
        raw("ids", "I64", &[1, 1], [0xFF; 8]),
        raw("mask", "BOOL", &[1, 3], [1, 0, 1]),
        raw("norm.weight", "F16", &[1], [0x01, 0x7E]),
    ];
    let scene = Scene::model(llama_config(), &[&passed[..], &[dense(UP, &[4, 64])]].concat());
    scene.quantize(Format::MXFP4).unwrap();
    let bytes = fs::read(scene.out.join("model.safetensors")).unwrap();
    assert_eq!(scene.output().tensors().len(), passed.len() + 1);
    for Raw { name, dtype, shape, bytes: data } in passed {
        let found = SafeTensors::deserialize(&bytes).unwrap().tensor(&name).unwrap();
        assert_eq!(
            (&*found.dtype().to_string(), found.shape(), found.data()),
            (dtype, &*shape, &*data)
        );
    }
}

#[test]
#[expect(unsafe_code, reason = "to test the mapped constructor")]
fn misaligned_data_reads_the_same_when_mapped() {
    let folder = "fixtures/layouts/mlx/model";
    let scene = Scene::model(llama_config(), &[dense(UP, &[4, 64])]);
    for (path, name) in [(&*scene.source, UP), (folder.as_ref(), "experts.weight")] {
        // SAFETY: nothing writes to these files.
        let mapped = unsafe { Checkpoint::open_mapped(path) }.unwrap();
        assert_eq!(
            mapped.array(name).unwrap(),
            Checkpoint::open(path).unwrap().array(name).unwrap()
        );
    }
}

#[test]
#[expect(unsafe_code, reason = "to test the mapped constructor")]
fn a_dense_tensor_is_borrowed_where_it_is_mapped_and_of_the_wanted_type() {
    let folder = "fixtures/models/llama";
    let name = "model.embed_tokens.weight";
    // SAFETY: nothing writes to these files.
    let mapped = unsafe { Checkpoint::open_mapped(folder) }.unwrap();
    let read = Checkpoint::open(folder).unwrap();
    for (checkpoint, is_view) in [(&mapped, true), (&read, false)] {
        let entry = checkpoint.view_as::<microscale::half::bf16>(name).unwrap();
        assert_eq!((entry.is_view(), entry.mapv(f32::from)), (is_view, read.array(name).unwrap()));
    }
    assert_eq!(mapped.view_as::<f32>(name).unwrap(), read.array(name).unwrap());
}

#[test]
fn streaming_gives_the_bytes_of_quantizing_in_memory_at_any_thread_count() {
    let tensors = [dense("tall.weight", &[5000, 70]), dense("wide.weight", &[2, 300_010])];
    let scene = Scene::model(llama_config(), &tensors);
    let source = scene.open().unwrap();
    let format = Format::MXFP6_E3M2;
    let [one, three] = [1, 3].map(|threads| {
        let target = Target::new(scene.path(&threads.to_string())).max_shard_size(1000);
        let report = on_threads(threads, || {
            Plan::quantize(&source, target.clone(), format).unwrap().run().unwrap()
        });
        (contents(target.path()), report.error)
    });
    assert!(one == three && one.0.contains_key("model-00002-of-00002.safetensors"));
    for Raw { name, .. } in tensors {
        let expected = Quantizer::new(format)
            .scale_rule(ScaleRule::Mse)
            .quantize(&source.array(&name).unwrap());
        assert_eq!(
            Checkpoint::open(scene.path("1")).unwrap().tensor(&name).unwrap(),
            expected.unwrap()
        );
    }
}

#[test]
fn a_checkpoint_shows_its_config_its_metadata_and_its_stored_types() {
    let scene = Scene::empty();
    let header =
        r#"{"__metadata__":{"by":"me"},"w":{"dtype":"F16","shape":[1],"data_offsets":[0,2]}}"#;
    scene.write("model.safetensors", with_header(header, &[0x00, 0x3C]));
    assert_eq!(scene.open().unwrap().config_json(), None);
    scene.write("config.json", r#"{"limit": Infinity}"#);

    let checkpoint = scene.open().unwrap();
    assert_eq!(checkpoint.config_json().unwrap(), "{\n  \"limit\": Infinity\n}\n");
    assert_eq!(checkpoint.metadata()["by"], "me");
    assert_eq!(checkpoint.info("w").unwrap().stored_type().unwrap(), "F16");

    let packed = Checkpoint::open("fixtures/layouts/ct-mxfp4/model").unwrap();
    assert_eq!(packed.info(UP).unwrap().stored_type(), None);
    assert_fails(packed.bytes(UP), &[UP, "mxfp4"]);
}
