; The thread pool. A kernel is void(ptr arguments, i64 task, ptr scratch).
;
; A caller deals a job's tasks into shares, and opens the door. Helpers come in, take tasks until
; none is left, and leave. The caller does the same, closes the door, and waits for those inside. So
; it never waits for a helper that is asleep, and threads seldom write to the same cache line.
; A thread takes from its own share while that lasts. So it reads one stream, and meets the same
; data, still in its caches, in the next kernel and the next call.
; pool.py mirrors these layouts. Each family of processors has a file that defines @relax and the
; functions on the float mode.

%Job = type { ptr, ptr, i64 }                        ; kernel, arguments, tasks
; The door counts the helpers inside in its lowest 16 bits. Above those it counts how often it has
; been opened or closed, which is odd while it is open.
%Pool = type {
  i64, %Job, [12 x i64],                             ; 0: the door; 1: the job
  i64, i64, [14 x i64],                              ; 3: whether a caller holds the pool; 4: the team
  i64, ptr,                                          ; 6: the number of workers; 7: their array
  ptr                                                ; 8: a share for the caller and each worker
}
%Worker = type { i64, ptr, ptr, ptr, i64, [11 x i64] }  ; asleep, lock, scratch, stand-in's, number
%Caller = type { ptr, ptr, ptr }                     ; the pool, scratch, and OpenMP's functions or null
%Share = type { i64, i64, i64, [13 x i64] }          ; tasks left in it; the first and the last of them
%Rest = type { ptr, ptr, ptr, i64 }                  ; a table, its slots, the caller, and a record
%Team = type { %Rest, i64, i64 }                     ; its work; 1: the report; 2: whether it is over

; CPython's own locks put a thread to sleep on every platform, and need no interpreter lock.
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @sched_yield()

; Whether subnormals are flushed, and how results round, are settings of each thread. Any thread
; may take any task, so each runs with IEEE's defaults.
define internal void @run_task(ptr %kernel, ptr %arguments, i64 %task, ptr %scratch) nounwind {
entry:
  %mode = call i64 @float_mode()
  %default = call i64 @default_float_mode(i64 %mode)
  %is_default = icmp eq i64 %mode, %default
  br i1 %is_default, label %plain, label %switch
plain:
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  ret void
switch:
  call void @set_float_mode(i64 %default)
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  call void @set_float_mode(i64 %mode)
  ret void
}

define internal i64 @share_count(ptr %pool, i64 %tasks) nounwind {
  %workers_at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %workers = load i64, ptr %workers_at
  %threads = add i64 %workers, 1
  %count = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  ret i64 %count
}

; Divide the tasks into even stretches.
define internal void @deal(ptr %pool, i64 %tasks) nounwind {
entry:
  %shares_at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %shares = load ptr, ptr %shares_at
  %count = call i64 @share_count(ptr %pool, i64 %tasks)
  br label %fill
fill:
  %index = phi i64 [ 0, %entry ], [ %next, %fill ]
  %start = phi i64 [ 0, %entry ], [ %end, %fill ]
  %next = add i64 %index, 1
  %scaled = mul i64 %next, %tasks
  %end = udiv i64 %scaled, %count
  %size = sub i64 %end, %start
  %last = sub i64 %end, 1
  %left_at = getelementptr %Share, ptr %shares, i64 %index, i32 0
  %first_at = getelementptr %Share, ptr %shares, i64 %index, i32 1
  %last_at = getelementptr %Share, ptr %shares, i64 %index, i32 2
  store i64 %size, ptr %left_at
  store i64 %start, ptr %first_at
  store i64 %last, ptr %last_at
  %more = icmp ult i64 %next, %count
  br i1 %more, label %fill, label %done
done:
  ret void
}

; A share's next task, or -1. Its owner takes the first, and others the last.
define internal i64 @take(ptr %share, i1 %is_own) nounwind {
entry:
  %seen = load atomic i64, ptr %share monotonic, align 8
  %has_some = icmp sgt i64 %seen, 0
  br i1 %has_some, label %claim, label %none
claim:
  %left = atomicrmw sub ptr %share, i64 1 monotonic
  %won = icmp sgt i64 %left, 0
  br i1 %won, label %pick, label %none
pick:
  %field = select i1 %is_own, i64 1, i64 2
  %step = select i1 %is_own, i64 1, i64 -1
  %end_at = getelementptr i64, ptr %share, i64 %field
  %task = atomicrmw add ptr %end_at, i64 %step monotonic
  ret i64 %task
none:
  ret i64 -1
}

; Run tasks until no share has one. The caller is thread 0.
define internal void @drain(ptr %pool, ptr %scratch, i64 %thread) nounwind {
entry:
  %job_at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %job = load %Job, ptr %job_at
  %kernel = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %tasks = extractvalue %Job %job, 2
  %shares_at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %shares = load ptr, ptr %shares_at
  %count = call i64 @share_count(ptr %pool, i64 %tasks)
  %end = add i64 %thread, %count
  br label %visit
visit:
  %turn = phi i64 [ %thread, %entry ], [ %next, %move_on ]
  %index = urem i64 %turn, %count
  %share = getelementptr %Share, ptr %shares, i64 %index
  %is_own = icmp eq i64 %turn, %thread
  br label %look
look:
  %task = call i64 @take(ptr %share, i1 %is_own)
  %is_empty = icmp eq i64 %task, -1
  br i1 %is_empty, label %move_on, label %work
work:
  call void @run_task(ptr %kernel, ptr %arguments, i64 %task, ptr %scratch)
  br label %look
move_on:
  %next = add i64 %turn, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %visit, label %done
done:
  ret void
}

; How often the door has been opened or closed.
define internal i64 @swings(ptr %pool) nounwind {
  %door = load atomic i64, ptr %pool seq_cst, align 8
  %swings = lshr i64 %door, 16
  ret i64 %swings
}

; Help with each job that comes. Gives up after a while with none, or once a word is set.
; `served` is the count of swings that it last came in at, and so is the result.
define internal i64 @serve(ptr %pool, ptr %scratch, i64 %thread, i64 %served, ptr %stop) nounwind {
entry:
  br label %spin
spin:
  %known = phi i64 [ %served, %entry ], [ %known, %idle ], [ %found, %leave ]
  %spins = phi i64 [ 0, %entry ], [ %more, %idle ], [ 0, %leave ]
  %swings = call i64 @swings(ptr %pool)
  %looks_open = trunc i64 %swings to i1
  %is_new = icmp ne i64 %swings, %known
  %is_wanted = and i1 %looks_open, %is_new
  br i1 %is_wanted, label %enter, label %idle
enter:
  %door = atomicrmw add ptr %pool, i64 1 seq_cst
  %found = lshr i64 %door, 16
  %is_open = trunc i64 %found to i1
  br i1 %is_open, label %help, label %leave
help:
  call void @drain(ptr %pool, ptr %scratch, i64 %thread)
  br label %leave
leave:
  %ignored = atomicrmw sub ptr %pool, i64 1 seq_cst
  br label %spin
idle:
  call void @relax()
  %more = add i64 %spins, 1
  %is_patient = icmp ult i64 %more, 4000
  %word = load atomic i64, ptr %stop monotonic, align 8
  %is_clear = icmp eq i64 %word, 0
  %goes_on = and i1 %is_patient, %is_clear
  br i1 %goes_on, label %spin, label %done
done:
  ret i64 %known
}

; A worker's whole life: serve, and then sleep until a caller wakes it.
define void @work(ptr %pool, ptr %worker) nounwind {
entry:
  %never = alloca i64
  store i64 0, ptr %never
  %fields = load %Worker, ptr %worker
  %lock = extractvalue %Worker %fields, 1
  %scratch = extractvalue %Worker %fields, 2
  %thread = extractvalue %Worker %fields, 4
  br label %again
again:
  %earlier = phi i64 [ 0, %entry ], [ %served, %retract ], [ %served, %sleep ]
  %served = call i64 @serve(ptr %pool, ptr %scratch, i64 %thread, i64 %earlier, ptr %never)
  store atomic i64 1, ptr %worker seq_cst, align 8
  %swings = call i64 @swings(ptr %pool)
  %is_open = trunc i64 %swings to i1
  %is_new = icmp ne i64 %swings, %served
  %is_wanted = and i1 %is_open, %is_new
  br i1 %is_wanted, label %retract, label %sleep
retract:
  ; A job came meanwhile. If its caller saw the flag, the lock is being released: take it.
  %unseen = atomicrmw xchg ptr %worker, i64 0 seq_cst
  %seen = icmp eq i64 %unseen, 0
  br i1 %seen, label %sleep, label %again
sleep:
  %ignored = call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %again
}

define internal void @wake(ptr %pool, i64 %wanted) nounwind {
entry:
  %count_at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %workers_at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %count = load i64, ptr %count_at
  %workers = load ptr, ptr %workers_at
  %limit = call i64 @llvm.umin.i64(i64 %count, i64 %wanted)
  br label %check
check:
  %index = phi i64 [ 0, %entry ], [ %next, %visit ], [ %next, %release ]
  %finished = icmp eq i64 %index, %limit
  br i1 %finished, label %done, label %visit
visit:
  %next = add i64 %index, 1
  %worker = getelementptr %Worker, ptr %workers, i64 %index
  %asleep = atomicrmw xchg ptr %worker, i64 0 seq_cst
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %check, label %release
release:
  %lock_at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %lock = load ptr, ptr %lock_at
  call void @PyThread_release_lock(ptr %lock)
  br label %check
done:
  ret void
}

; A member of OpenMP's team. The caller is member 0, and runs the table. Each other one stands in
; for a worker, which may still be awake and helping.
define internal void @member(ptr %team) nounwind {
entry:
  %rest = load %Rest, ptr %team
  %caller_at = extractvalue %Rest %rest, 2
  %caller = load %Caller, ptr %caller_at
  %pool = extractvalue %Caller %caller, 0
  %openmp = extractvalue %Caller %caller, 2
  %entries = load { ptr, ptr }, ptr %openmp
  %ask = extractvalue { ptr, ptr } %entries, 1
  %over_at = getelementptr %Team, ptr %team, i32 0, i32 2
  %number = call i32 %ask()
  %leads = icmp eq i32 %number, 0
  br i1 %leads, label %lead, label %borrow
lead:
  %table = extractvalue %Rest %rest, 0
  %slots = extractvalue %Rest %rest, 1
  %record = extractvalue %Rest %rest, 3
  %stream = ptrtoint ptr %caller_at to i64
  %report = call i64 @run_records(ptr %table, ptr %slots, i64 %stream, i64 %record)
  %report_at = getelementptr %Team, ptr %team, i32 0, i32 1
  store i64 %report, ptr %report_at
  store atomic i64 1, ptr %over_at monotonic, align 8
  br label %done
borrow:
  %thread = zext i32 %number to i64
  %workers_at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %workers = load ptr, ptr %workers_at
  %index = sub i64 %thread, 1
  %scratch_at = getelementptr %Worker, ptr %workers, i64 %index, i32 3
  %scratch = load ptr, ptr %scratch_at
  br label %help
help:
  %earlier = phi i64 [ 0, %borrow ], [ %served, %give_way ]
  %served = call i64 @serve(ptr %pool, ptr %scratch, i64 %thread, i64 %earlier, ptr %over_at)
  %over = load atomic i64, ptr %over_at monotonic, align 8
  %goes_on = icmp eq i64 %over, 0
  br i1 %goes_on, label %give_way, label %done
give_way:
  %ignored = call i32 @sched_yield()   ; the caller may be waiting for this core
  br label %help
done:
  ret void
}

; Run a table from a record on, with the team that @run has reserved. To gather it anew for each
; step would take as long as a small kernel does.
define internal i64 @run_with_team(ptr %table, ptr %slots, i64 %stream, i64 %record) nounwind {
  %team = alloca { %Team, [10 x i64] }, align 128   ; the members watch its cache line
  %caller_at = inttoptr i64 %stream to ptr
  %with_table = insertvalue %Team zeroinitializer, ptr %table, 0, 0
  %with_slots = insertvalue %Team %with_table, ptr %slots, 0, 1
  %with_caller = insertvalue %Team %with_slots, ptr %caller_at, 0, 2
  %whole = insertvalue %Team %with_caller, i64 %record, 0, 3
  store %Team %whole, ptr %team
  %caller = load %Caller, ptr %caller_at
  %pool = extractvalue %Caller %caller, 0
  %openmp = extractvalue %Caller %caller, 2
  %parallel = load ptr, ptr %openmp
  %count_at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %workers = load i64, ptr %count_at
  %threads = add i64 %workers, 1
  %members = trunc i64 %threads to i32
  call void %parallel(ptr @member, ptr %team, i32 %members, i32 0)
  %reserved = getelementptr %Pool, ptr %pool, i32 0, i32 4
  store atomic i64 0, ptr %reserved release, align 8
  %report_at = getelementptr %Team, ptr %team, i32 0, i32 1
  %report = load i64, ptr %report_at
  ret i64 %report
}

; Run every task of a job. Or else reserve OpenMP's team, and ask for it with a status of -2.
define i32 @run(ptr %caller_at, ptr %job_at) nounwind {
entry:
  %caller = load %Caller, ptr %caller_at
  %pool = extractvalue %Caller %caller, 0
  %scratch = extractvalue %Caller %caller, 1
  %openmp = extractvalue %Caller %caller, 2
  %has_workers = icmp eq ptr %openmp, null
  %job = load %Job, ptr %job_at
  %kernel = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %tasks = extractvalue %Job %job, 2
  %held = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %reserved = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %single = icmp eq i64 %tasks, 1
  br i1 %single, label %alone, label %choose
choose:
  br i1 %has_workers, label %hold, label %reserve
reserve:
  %was_reserved = atomicrmw xchg ptr %reserved, i64 1 acquire
  %has_no_team = icmp eq i64 %was_reserved, 0
  br i1 %has_no_team, label %ask, label %hold
ask:
  ret i32 -2
hold:
  %was_held = atomicrmw xchg ptr %held, i64 1 acquire
  %free = icmp eq i64 %was_held, 0
  br i1 %free, label %open, label %alone
alone:
  %task = phi i64 [ 0, %entry ], [ 0, %hold ], [ %next, %alone ]
  call void @run_task(ptr %kernel, ptr %arguments, i64 %task, ptr %scratch)
  %next = add i64 %task, 1
  %more = icmp ult i64 %next, %tasks
  br i1 %more, label %alone, label %done
open:
  call void @deal(ptr %pool, i64 %tasks)
  %shared_job = getelementptr %Pool, ptr %pool, i32 0, i32 1
  store %Job %job, ptr %shared_job
  %closed = atomicrmw add ptr %pool, i64 u0x10000 seq_cst
  br i1 %has_workers, label %call_workers, label %work
call_workers:
  %others = sub i64 %tasks, 1
  call void @wake(ptr %pool, i64 %others)
  br label %work
work:
  call void @drain(ptr %pool, ptr %scratch, i64 0)
  %opened = atomicrmw add ptr %pool, i64 u0x10000 seq_cst
  br label %wait
wait:
  %door = load atomic i64, ptr %pool seq_cst, align 8
  %inside = and i64 %door, u0xFFFF
  %finished = icmp eq i64 %inside, 0
  br i1 %finished, label %give_back, label %idle
idle:
  call void @relax()
  br label %wait
give_back:
  store atomic i64 0, ptr %held release, align 8
  br label %done
done:
  ret i32 0
}

declare i64 @llvm.umin.i64(i64, i64)
