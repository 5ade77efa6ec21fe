//! What each device would do with a node: take it, take a lowered form of it, or refuse. Nodes that
//! differ only in names and storages are of one *kind*, and each kind is asked about once.

use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;

use opdock_ops::Attr;
use opdock_sdk::{Node, Precision};
use rustc_hash::FxHashMap;

use crate::Support;
use crate::cost::Work;
use crate::plan::lower::{self, Literals, Rule};
use crate::plan::program::Storages;
use crate::workspace::Member;

/// In choosing among rules, this many operations weigh as much as one byte.
const FLOPS_PER_BYTE: f64 = 50.0;

/// How a device would compute a node.
pub struct Offer {
    pub precision: Precision,
    /// `None` where it takes the node as it is.
    pub detour: Option<Detour>,
    /// The bytes of the detour's own intermediates that are alive at once, roughly.
    pub working: usize,
    /// Compares detours without a calibration.
    effort: f64,
}

/// A lowering of a node that the device refused.
pub struct Detour {
    pub rule: Rule,
    pub refusal: Arc<str>,
    parts: Vec<usize>,
}

impl Offer {
    /// Whether the device has a kernel for the op, if only for dense inputs.
    pub fn is_native(&self) -> bool {
        self.detour.as_ref().is_none_or(|detour| matches!(detour.rule, Rule::Dense(_)))
    }
}

pub type Answer = Result<Rc<Offer>, Arc<str>>;

struct Kind {
    node: Rc<Node>,
    answers: Vec<Option<Answer>>,
    seconds: Vec<Option<f64>>,
}

pub struct Offers<'a> {
    members: &'a [Member],
    /// Whether rules beyond making inputs dense may be used.
    pub may_lower: bool,
    kinds: Vec<Kind>,
    by_signature: FxHashMap<Vec<u8>, usize>,
    signature: Vec<u8>,
    literals: Literals,
}

impl<'a> Offers<'a> {
    pub fn new(members: &'a [Member], may_lower: bool) -> Self {
        let (kinds, by_signature, signature, literals) = Default::default();
        Self { members, may_lower, kinds, by_signature, signature, literals }
    }

    pub fn kind_of(&mut self, node: &Node) -> usize {
        let signature = &mut self.signature;
        signature.clear();
        signature.extend(node.op.as_bytes());
        for (name, value) in node.attrs.iter() {
            // Printing a float would take as long as all the rest.
            let _ = match value {
                Attr::Float(real) => write!(signature, " {name}=f{:x}", real.to_bits()),
                _ => write!(signature, " {name}={value}"),
            };
        }
        signature.push(0);
        for tensor in node.inputs.iter().map(Option::as_ref).chain(node.outputs.iter().map(Some)) {
            let head = tensor.map_or([usize::MAX; 3], |tensor| {
                [tensor.dtype.code() as usize, tensor.rank(), tensor.offset]
            });
            let axes =
                tensor.into_iter().flat_map(|tensor| tensor.shape.iter().chain(&tensor.strides));
            head.iter().chain(axes).for_each(|number| signature.extend(number.to_ne_bytes()));
        }
        if let Some(&kind) = self.by_signature.get(signature) {
            return kind;
        }
        self.by_signature.insert(signature.clone(), self.kinds.len());
        let devices = self.members.len();
        self.kinds.push(Kind {
            node: Rc::new(node.clone()),
            answers: vec![None; devices],
            seconds: vec![None; devices],
        });
        self.kinds.len() - 1
    }

    pub fn answer(&mut self, kind: usize, device: usize) -> Answer {
        if let Some(known) = &self.kinds[kind].answers[device] {
            return known.clone();
        }
        let node = self.kinds[kind].node.clone();
        let answer = self.ask(&node, device).or_else(|refusal| {
            // A rule that led back to this kind would find it refused.
            self.kinds[kind].answers[device] = Some(Err(refusal.clone()));
            let detours = self
                .rules(&node)
                .into_iter()
                .filter_map(|rule| self.detour(&node, device, rule, &refusal));
            detours.min_by(|a, b| a.effort.total_cmp(&b.effort)).ok_or(refusal)
        });
        self.kinds[kind].answers[device].insert(answer.map(Rc::new)).clone()
    }

    /// The predicted time of the device's offer. The first call calibrates the device.
    pub fn seconds(&mut self, kind: usize, device: usize) -> f64 {
        if let Some(known) = self.kinds[kind].seconds[device] {
            return known;
        }
        let offer = self.answer(kind, device).ok();
        let seconds = match offer.as_ref().and_then(|offer| offer.detour.as_ref()) {
            Some(detour) => detour.parts.iter().map(|&part| self.seconds(part, device)).sum(),
            None => {
                let (device, node) = (&self.members[device].device, &self.kinds[kind].node);
                device
                    .own_estimate(node)
                    .unwrap_or_else(|| device.calibration().seconds(Work::of(node)))
            }
        };
        *self.kinds[kind].seconds[device].insert(seconds)
    }

    pub fn rules(&self, node: &Node) -> Vec<Rule> {
        let mut rules = lower::rules(node);
        rules.retain(|rule| self.may_lower || matches!(rule, Rule::Dense(_)));
        rules
    }

    pub fn apply(
        &mut self,
        rule: &Rule,
        node: &Node,
        storages: &mut Storages,
    ) -> Option<Vec<Node>> {
        lower::apply(rule, node, storages, &mut self.literals)
    }

    /// The nodes that a rule would give, on storages that belong to no program.
    pub fn try_out(&mut self, rule: &Rule, node: &Node) -> Option<Vec<Node>> {
        let (mut storages, mut node) = (Storages::default(), node.clone());
        let mut renamed = FxHashMap::default();
        for tensor in node.inputs.iter_mut().flatten().chain(&mut node.outputs) {
            let fresh = || {
                storages
                    .new_tensor("", tensor.ty.clone(), crate::plan::program::Content::Computed)
                    .storage
            };
            tensor.storage = *renamed.entry(tensor.storage).or_insert_with(fresh);
        }
        self.apply(rule, &node, &mut storages)
    }

    fn ask(&self, node: &Node, device: usize) -> Result<Offer, Arc<str>> {
        let device = &self.members[device].device;
        match device.ask(node) {
            Support::No(reason) => Err(reason.into()),
            Support::Yes(Precision::Reduced) if node.attrs.get("precise").is_some() => {
                Err("it has only reduced precision, and the node is precise".into())
            }
            Support::Yes(precision) => {
                let work = Work::of(node);
                Ok(Offer {
                    precision,
                    detour: None,
                    working: 0,
                    effort: work.bytes + work.flops / FLOPS_PER_BYTE,
                })
            }
        }
    }

    fn detour(
        &mut self,
        node: &Node,
        device: usize,
        rule: Rule,
        refusal: &Arc<str>,
    ) -> Option<Offer> {
        let mut whole = Offer { precision: Precision::Full, detour: None, working: 0, effort: 0.0 };
        let mut parts = Vec::new();
        for part in self.try_out(&rule, node)? {
            let kind = self.kind_of(&part);
            let offer = self.answer(kind, device).ok()?;
            let results: usize = part.outputs.iter().map(|output| output.bytes()).sum();
            whole.working = whole.working.max(offer.working + results);
            whole.effort += offer.effort;
            if offer.precision == Precision::Reduced {
                whole.precision = Precision::Reduced;
            }
            parts.push(kind);
        }
        Some(Offer { detour: Some(Detour { rule, refusal: refusal.clone(), parts }), ..whole })
    }
}
