//! Reads the pods that `deploy/kubernetes/base` describes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

pub const NAMESPACE: &str = "data";

pub struct KubernetesManifests {
    kustomization: Value,
    objects: Vec<Value>,
}

/// One pod of a StatefulSet.
pub struct Pod {
    pub name: String,
    /// The pod's DNS name, if its Service publishes the name before the pod is ready.
    pub host: Option<String>,
    spec: Value,
}

impl KubernetesManifests {
    pub fn read() -> Result<Self> {
        let kustomization = documents("kustomization.yaml")?.remove(0);
        let mut objects = Vec::new();
        for file in items(&kustomization["resources"]) {
            objects.extend(documents(text(file)?)?);
        }
        Ok(Self {
            kustomization,
            objects,
        })
    }

    pub fn pods(&self, stateful_set: &str) -> Result<Vec<Pod>> {
        let set = &self.object("StatefulSet", stateful_set)?["spec"];
        let service = text(&set["serviceName"])?;
        let published = &self.object("Service", service)?["spec"];
        let is_named =
            published["clusterIP"] == "None" && published["publishNotReadyAddresses"] == true;
        let pod = |ordinal| Pod {
            name: format!("{stateful_set}-{ordinal}"),
            host: is_named.then(|| format!("{stateful_set}-{ordinal}.{service}.{NAMESPACE}.svc")),
            spec: set["template"]["spec"].clone(),
        };
        let replicas = set["replicas"].as_u64().context("no replicas")?;
        Ok((0..replicas).map(pod).collect())
    }

    pub fn service_port(&self, service: &str, name: &str) -> Result<u16> {
        let ports = &self.object("Service", service)?["spec"]["ports"];
        Ok(u16::deserialize(&named(ports, name)?["port"])?)
    }

    /// Makes the pod's volumes under `root`, and fills those that are ConfigMaps.
    pub fn mount(&self, pod: &Pod, root: &Path) -> Result<()> {
        for mount in items(&pod.container()["volumeMounts"]) {
            let directory = root.join(text(&mount["mountPath"])?.trim_start_matches('/'));
            fs::create_dir_all(&directory)?;
            let volume = named(&pod.spec["volumes"], text(&mount["name"])?).ok();
            if let Some(map) = volume.and_then(|volume| volume["configMap"]["name"].as_str()) {
                let map = named(&self.kustomization["configMapGenerator"], map)?;
                for file in items(&map["files"]) {
                    fs::copy(path_of(text(file)?), directory.join(text(file)?))?;
                }
            }
        }
        Ok(())
    }

    fn object(&self, kind: &str, name: &str) -> Result<&Value> {
        let mut objects = self.objects.iter();
        let found = objects.find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
        found.with_context(|| format!("there is no {kind} {name}"))
    }
}

impl Pod {
    /// The container's environment variables. A Secret's value is taken to be the Secret's name.
    pub fn environment(&self) -> Result<Vec<(&str, &str)>> {
        let mut environment = Vec::new();
        for variable in items(&self.container()["env"]) {
            let source = &variable["valueFrom"];
            let value = match source["fieldRef"]["fieldPath"].as_str() {
                Some("metadata.name") => &self.name,
                Some("metadata.namespace") => NAMESPACE,
                _ => text(&source["secretKeyRef"]["name"])?,
            };
            environment.push((text(&variable["name"])?, value));
        }
        Ok(environment)
    }

    /// The container's arguments, with each `$(VARIABLE)` filled in.
    pub fn arguments(&self) -> Result<Vec<String>> {
        let mut arguments = Vec::<String>::deserialize(&self.container()["args"])?;
        for (name, value) in self.environment()? {
            for argument in &mut arguments {
                *argument = argument.replace(&format!("$({name})"), value);
            }
        }
        Ok(arguments)
    }

    pub fn port(&self, name: &str) -> Result<u16> {
        let port = named(&self.container()["ports"], name)?;
        Ok(u16::deserialize(&port["containerPort"])?)
    }

    /// The port and the path of an HTTP probe.
    pub fn probe(&self, probe: &str) -> Result<(u16, &str)> {
        let request = &self.container()[probe]["httpGet"];
        Ok((self.port(text(&request["port"])?)?, text(&request["path"])?))
    }

    fn container(&self) -> &Value {
        &self.spec["containers"][0]
    }
}

fn path_of(file: &str) -> PathBuf {
    let base = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/kubernetes/base");
    Path::new(base).join(file)
}

fn documents(file: &str) -> Result<Vec<Value>> {
    let yaml = fs::read_to_string(path_of(file))?;
    let documents = serde_norway::Deserializer::from_str(&yaml).map(Value::deserialize);
    Ok(documents.collect::<Result<_, _>>()?)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn named<'a>(list: &'a Value, name: &str) -> Result<&'a Value> {
    let found = items(list).find(|item| item["name"] == name);
    found.with_context(|| format!("nothing is named {name} in {list}"))
}

fn text(value: &Value) -> Result<&str> {
    value
        .as_str()
        .with_context(|| format!("{value} is no text"))
}
