//! What a dataflow is built with.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use timely::dataflow::operators::Probe;
use timely::dataflow::{InputHandleVec, Scope, StreamVec};

use super::Epoch;
use super::operators::WatermarkHold;
use super::pace::{Input, Reader, Settings, StoredWatermark};
use super::plan::{Plan, describe_states};
use super::shared::Shared;
use super::startup::WorkerStartup;
use crate::backend::Declarations;
use crate::connect::{Source, SourceDriver, Start};
use crate::job::{PreparedJob, Preview};
use crate::state::States;
use crate::{Error, ErrorKind, Job, Result, Subtask, block_on};

/// How often a validation is repeated while it fails differently each time.
const MAX_VALIDATION_ATTEMPTS: usize = 10;

/// A timely stream in a checkpointed dataflow. All of timely's stateless operators work on it.
pub type Stream<'scope, D> = StreamVec<'scope, Epoch, D>;

/// One worker's dataflow while it is built. [`Runner::run`](super::Runner::run) hands it out.
///
/// Each source, stateful operator and sink has a name, which identifies its state across restarts.
/// They are opened when the whole dataflow is built and validated.
pub struct Flow<'scope> {
    pub(super) scope: Scope<'scope, Epoch>,
    pub(super) shared: Rc<Shared>,
    /// From the keyed operator that was built last.
    pub(super) holds: RefCell<Option<Stream<'scope, WatermarkHold>>>,
    startup: RefCell<WorkerStartup>,
    plan: RefCell<Plan>,
    declared: RefCell<Vec<(String, Declarations)>>,
    unopened: RefCell<Vec<Box<dyn Node>>>,
    /// The descriptions of the sinks.
    outputs: RefCell<Vec<String>>,
    has_timed_source: Cell<bool>,
    watermark_reset: Option<u64>,
    opened: OnceCell<OpenFlow>,
}

/// What a worker's dataflow has once the job is open.
pub(super) struct OpenFlow {
    pub job: Job,
    pub watermark: StoredWatermark,
    pub inputs: RefCell<Vec<Box<dyn Input>>>,
}

/// A source, operator or sink that is built, and waits for the job.
pub(super) trait Node {
    /// Checks it against the checkpoint that a start would restore, and changes nothing.
    fn validate(&self, _preview: &Preview, _prepared: &mut PreparedJob) -> Result<()> {
        Ok(())
    }

    fn open(self: Box<Self>, flow: &OpenFlow) -> Result<()>;
}

impl<F: FnOnce(&OpenFlow) -> Result<()>> Node for F {
    fn open(self: Box<Self>, flow: &OpenFlow) -> Result<()> {
        self(flow)
    }
}

impl<'scope> Flow<'scope> {
    /// Reads `source`, from where the restored checkpoint left it. Every worker has an instance,
    /// which reads its share of the splits.
    pub fn source<S>(&self, name: &str, source: S) -> Result<Stream<'scope, S::Record>>
    where
        S: Source<Record: Clone> + 'static,
    {
        self.read(name, source, true)
    }

    /// Like [`source`](Self::source), for input without event time, such as rules to broadcast. It
    /// never holds back the watermark of a source that has event time.
    pub fn timeless_source<S>(&self, name: &str, source: S) -> Result<Stream<'scope, S::Record>>
    where
        S: Source<Record: Clone> + 'static,
    {
        self.read(name, source, false)
    }

    /// Makes the sources wait for `stream`, as they do for every stateful operator and sink. It is
    /// for a slow branch that ends in neither.
    pub fn keep_pace_with<D: 'static>(&self, stream: Stream<'scope, D>) {
        stream.probe_with(&self.shared.probe);
    }

    /// Which of the job's workers this is.
    pub fn subtask(&self) -> Subtask {
        self.shared.subtask
    }

    /// Has this worker call `open` once the job is open, before any record flows. Name the backends
    /// that it opens with [`JobBuilder::declare`](crate::JobBuilder::declare).
    pub fn on_open(&self, open: impl FnOnce(&Job) -> Result<()> + 'static) -> Result<()> {
        self.add_node(Box::new(move |flow: &OpenFlow| open(&flow.job)))
    }

    /// This process's part of the job. Prefer [`on_open`](Self::on_open): this call opens the job
    /// at once, so what is built after it is validated only when the running job is fenced.
    ///
    /// If the job cannot be opened, the call unwinds to the runner, which returns the error.
    pub fn job(&self) -> &Job {
        match self.shared.failure.note(self.open(false)) {
            Some(flow) => &flow.job,
            None => std::panic::resume_unwind(Box::new("the job could not be opened")),
        }
    }

    /// The timely scope, for nested scopes and operators of your own.
    pub fn scope(&self) -> Scope<'scope, Epoch> {
        self.scope
    }

    pub(super) fn new(
        scope: Scope<'scope, Epoch>,
        shared: Rc<Shared>,
        startup: WorkerStartup,
        settings: &Settings,
    ) -> Self {
        let mut plan = Plan::default();
        plan.push(settings.restore_options.clone(), String::new());
        Self {
            scope,
            shared,
            holds: RefCell::default(),
            startup: startup.into(),
            plan: plan.into(),
            declared: RefCell::default(),
            unopened: RefCell::default(),
            outputs: RefCell::default(),
            has_timed_source: Cell::default(),
            watermark_reset: settings.watermark_reset,
            opened: OnceCell::new(),
        }
    }

    /// Ends the building, and opens the job and all nodes.
    pub(super) fn finish(self) -> Result<OpenFlow> {
        // Stateless operators have no names, but they show in the number of timely's identifiers.
        let size = self.scope.worker().peek_identifier();
        let end = format!("the end of a dataflow of {size} scopes, operators and channels");
        self.plan.borrow_mut().push(end, String::new());
        if let Some(flow) = self.opened.get() {
            flow.job.check_declared(self.declared.take())?;
            self.report_plan(true)?;
        }
        let flow = self.open(true)?;
        if !self.has_timed_source.get() {
            flow.inputs.borrow_mut().iter_mut().for_each(|input| input.hold_watermark());
        }
        self.opened.into_inner().ok_or_else(crate::executor::closed)
    }

    /// Adds a named node to the plan. `structure` says what it is, and `input` what it reads.
    pub(super) fn declare(
        &self,
        name: &str,
        declarations: &Declarations,
        structure: &str,
        input: String,
    ) -> Result<()> {
        crate::state::check_name(name)?;
        let mut declared = self.declared.borrow_mut();
        if name == StoredWatermark::OPERATOR || declared.iter().any(|(other, _)| other == name) {
            return Err(Error::invalid(format_args!(
                "{name:?} is already open: names must differ"
            )));
        }
        declared.push((name.to_owned(), declarations.clone()));
        let states = describe_states(declarations);
        self.plan.borrow_mut().push(format!("{name:?}, {structure} ({states})"), input);
        Ok(())
    }

    /// Refuses a second sink with the same `description`.
    pub(super) fn declare_output(&self, description: &str) -> Result<()> {
        let mut outputs = self.outputs.borrow_mut();
        if !description.is_empty() && outputs.iter().any(|other| other == description) {
            return Err(Error::invalid(format_args!(
                "another sink of this job writes {description}: give each its own"
            )));
        }
        outputs.push(description.to_owned());
        Ok(())
    }

    pub(super) fn add_node(&self, node: Box<dyn Node>) -> Result<()> {
        match self.opened.get() {
            Some(flow) => node.open(flow),
            None => {
                self.unopened.borrow_mut().push(node);
                Ok(())
            }
        }
    }

    fn open(&self, is_complete: bool) -> Result<&OpenFlow> {
        if let Some(flow) = self.opened.get() {
            return Ok(flow);
        }
        if let Some(prepared) = &mut self.startup.borrow_mut().prepared {
            prepared.declare(self.declared.borrow().clone(), is_complete);
            self.validate(prepared)?;
        }
        let job = self.report_plan(is_complete)?;
        self.shared.key_groups.set(job.key_groups());
        let watermark = StoredWatermark::open(&job, self.subtask(), self.watermark_reset)?;
        let flow =
            self.opened.get_or_init(|| OpenFlow { job, watermark, inputs: RefCell::default() });
        self.unopened.take().into_iter().try_for_each(|node| node.open(flow)).map(|()| flow)
    }

    /// The job that is running changes its output meanwhile, so only the same failure twice in a
    /// row is damage.
    fn validate(&self, prepared: &mut PreparedJob) -> Result<()> {
        let mut previous = None;
        for attempt in 1.. {
            let preview = block_on(prepared.preview())?;
            let nodes = self.unopened.borrow();
            let Err(cause) = nodes.iter().try_for_each(|node| node.validate(&preview, prepared))
            else {
                break;
            };
            let is_repeated = previous.replace(cause.to_string()) == Some(cause.to_string());
            if cause.kind() != ErrorKind::Damaged
                || is_repeated
                || attempt == MAX_VALIDATION_ATTEMPTS
            {
                return Err(cause);
            }
        }
        Ok(())
    }

    fn report_plan(&self, is_complete: bool) -> Result<Job> {
        let mut plan = self.plan.borrow().clone();
        plan.is_complete = is_complete;
        self.startup.borrow_mut().report(plan)
    }

    fn read<S>(&self, name: &str, source: S, is_timed: bool) -> Result<Stream<'scope, S::Record>>
    where
        S: Source<Record: Clone> + 'static,
    {
        let mut declarations = Declarations::new();
        SourceDriver::<S>::open_states(&mut States::declared(&mut declarations))?;
        let structure = if is_timed { "a source" } else { "a timeless source" };
        self.declare(name, &declarations, structure, source.describe())?;
        self.has_timed_source.update(|has| has | is_timed);
        let mut handle = InputHandleVec::new();
        let stream = handle.to_stream(self.scope);
        let (name, shared) = (name.to_owned(), self.shared.clone());
        self.add_node(Box::new(SourceNode {
            name,
            source,
            declarations,
            handle,
            is_timed,
            shared,
        }))?;
        Ok(stream)
    }
}

struct SourceNode<S: Source<Record: Clone + 'static>> {
    name: String,
    source: S,
    declarations: Declarations,
    handle: InputHandleVec<Epoch, S::Record>,
    is_timed: bool,
    shared: Rc<Shared>,
}

impl<S: Source<Record: Clone> + 'static> Node for SourceNode<S> {
    fn validate(&self, preview: &Preview, _: &mut PreparedJob) -> Result<()> {
        let Shared { subtask, waker, .. } = &*self.shared;
        let start = Start::new(&preview.run, &self.name, *subtask, waker.clone());
        block_on(SourceDriver::validate(&self.source, preview, &self.declarations, &start)?)
    }

    fn open(self: Box<Self>, flow: &OpenFlow) -> Result<()> {
        let Self { name, source, mut handle, is_timed, shared, .. } = *self;
        let driver =
            SourceDriver::open(&flow.job, &name, shared.subtask, source, shared.waker.clone());
        let driver = block_on(driver)?;
        handle.advance_to(flow.first_epoch());
        flow.inputs.borrow_mut().push(Box::new(Reader::new(driver, handle, is_timed)));
        Ok(())
    }
}

impl OpenFlow {
    pub fn first_epoch(&self) -> Epoch {
        Epoch::first_of(self.job.next_checkpoint_id())
    }
}

impl std::fmt::Debug for Flow<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Flow({})", self.subtask())
    }
}
