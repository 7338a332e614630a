//! A job's location, where its first state came from, and all that has happened there.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use tidelog::{CheckpointName, Job, JobBuilder};

use super::history::{GoneBack, History};
use super::state::State;
use crate::dfs::{Client, Dfs, Op};

pub struct Site {
    pub directory: &'static str,
    pub source: Option<Source>,
    pub history: RefCell<History>,
    /// Another job is taking this one's state over.
    pub claimed: Cell<bool>,
    /// The clients that asked to go back, and to where.
    pub going_back: RefCell<BTreeMap<usize, CheckpointName>>,
    dfs: Dfs,
}

#[derive(Clone)]
pub struct Source {
    /// The job that took the checkpoint.
    pub site: Rc<Site>,
    /// That job's directory, or a savepoint's.
    pub directory: String,
    /// The checkpoint that a savepoint holds.
    pub saved: Option<CheckpointName>,
    pub claim: bool,
}

impl Site {
    pub fn new(dfs: &Dfs, directory: &'static str, source: Option<Source>) -> Rc<Self> {
        let (history, claimed, going_back) = Default::default();
        Rc::new(Self { directory, source, history, claimed, going_back, dfs: dfs.clone() })
    }

    /// The same job on a copy of the store, where nothing that happens binds the original.
    pub fn fork(&self) -> Rc<Self> {
        let fork = Self::new(&self.dfs.fork(), self.directory, None);
        fork.history.borrow_mut().contents.clone_from(&self.history.borrow().contents);
        fork
    }

    pub fn dfs(&self) -> &Dfs {
        &self.dfs
    }

    pub fn builder(&self, client: &Client) -> JobBuilder {
        let builder = Job::builder(client.at(self.directory));
        match &self.source {
            Some(source) if source.claim => builder.claim(client.at(&source.directory)),
            Some(source) => builder.start_from(client.at(&source.directory)),
            None => builder,
        }
    }

    /// Notes what a run says that it restored, and returns the state that this means.
    pub fn started(&self, job: &Job, asked_for: Option<CheckpointName>) -> State {
        let restored = job.restored();
        // A checkpoint that an earlier run went back to still counts as requested.
        let went_back =
            asked_for.is_some() || self.gone_back().range(..job.generation()).count() > 0;
        let own = restored.filter(|r| !r.requested || went_back || self.source.is_none());
        let own = own.map(|restored| restored.name);
        assert!(asked_for.is_none() || own == asked_for, "it went back to {own:?}");
        self.history.borrow_mut().started(job.generation(), own);
        match (own, &self.source) {
            (Some(name), _) => self.content(name),
            (None, Some(source)) => {
                let name = restored.expect("the source is ignored").name;
                match source.saved {
                    Some(saved) => assert_eq!(name, saved),
                    // To the source, this job is one more successor.
                    None => source.site.history.borrow_mut().followed_by(name),
                }
                source.site.content(name)
            }
            (None, None) => State::new(),
        }
    }

    fn content(&self, name: CheckpointName) -> State {
        self.history.borrow().contents.get(&name).expect("no such checkpoint was taken").clone()
    }

    /// A request to go back holds once its start record is stored, whatever its sender has heard.
    pub fn gone_back(&self) -> GoneBack {
        let (starts, asked) = (format!("{}/starts/", self.directory), self.going_back.borrow());
        let stored = self.dfs.requests(Op::Put, &starts).into_iter().filter(|put| put.took_effect);
        let went_back = stored.filter_map(|put| {
            Some((put.path[starts.len()..].parse().unwrap(), *asked.get(&put.client)?))
        });
        went_back.collect()
    }
}
