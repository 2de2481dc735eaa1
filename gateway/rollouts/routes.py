"""The handlers. Each translates its call to one order for a steward. docs/rollouts.md is the reference."""

import asyncio

from aiohttp import web

from greenroom.gateway.models import Model
from greenroom.gateway.rollouts import requests
from greenroom.gateway.rollouts.requests import Query, read_optional_body, read_query
from greenroom.gateway.rollouts.stewards import Stewards
from greenroom.gateway.route import Call, Route, json_response
from greenroom.spec.errors import RequestError
from greenroom.spec.options import Deployment
from greenroom.transport import messages
from greenroom.transport.messages import Order, StewardAnswer

_UNPACKED = "Packed broadcasts are not supported. Send the tensors one by one."


def rollout_routes(deployment: Deployment, stewards: Stewards) -> list[Route]:
    with_lora = [stewards.by_key[key] for key, model in deployment.models.items() if model.worker.enable_lora]
    return _Handlers(stewards, with_lora, deployment.topology.conducting.names).routes()


class _Handlers:
    def __init__(self, stewards: Stewards, with_lora: list[Model], virtual_names: list[str]) -> None:
        self._stewards = stewards
        self._with_lora = with_lora
        self._virtual_names = virtual_names

    def routes(self) -> list[Route]:
        posts = (
            ("/pause", self._pause, "Stop generating. New requests wait", None),
            ("/resume", self._resume, "Generate again", None),
            ("/sleep", self._sleep, "Stop the engines, and free their memory", None),
            ("/wake_up", self._wake, "Start the engines again", None),
            ("/reset_prefix_cache", self._reset, "Forget the engines' cached blocks", None),
            ("/update_weights_from_disk", self._from_folder, "Serve a folder's weights", requests.FolderBody),
            ("/init_weight_transfer_engine", self._join, "Join a trainer's group", requests.InitBody),
            ("/start_weight_update", self._start, "Begin an update by broadcast", None),
            ("/update_weights", self._receive, "Receive tensors from the trainer", requests.UpdateBody),
            ("/finish_weight_update", self._finish, "Serve what was broadcast", None),
            ("/update_weight_version", self._rename, "Rename the served weights", requests.VersionBody),
            ("/v1/load_lora_adapter", self._load, "Serve a LoRA adapter", requests.LoadAdapterBody),
            ("/v1/unload_lora_adapter", self._unload, "Stop serving an adapter", requests.UnloadAdapterBody),
        )
        gets = (
            ("/is_paused", self._is_paused, "Whether generation is paused"),
            ("/is_sleeping", self._is_sleeping, "Whether the engines are asleep"),
            ("/weight_info", self._version, "The version of the served weights"),
            ("/get_world_size", self._size, "The ranks that the server adds to a trainer's group"),
        )
        return [
            *(Route("POST", path, run, summary, body, "admin") for path, run, summary, body in posts),
            *(Route("GET", *each, access="admin") for each in gets),
        ]

    async def _ask_all(self, query: Query, order: Order | None = None) -> list[StewardAnswer]:
        return await asyncio.gather(
            *(self._stewards.ask(m, order) for m in self._stewards.named(query.model))
        )

    async def _ask(self, call: Call, order: Order | None = None) -> str:
        """Returns the weight version."""
        answer = await self._stewards.ask(self._stewards.sole(read_query(call, Query).model), order)
        return answer.edition.weight_version

    async def _pause(self, call: Call) -> web.Response:
        query = read_query(call, requests.PauseQuery)
        mode = "wait" if query.wait_for_inflight_requests else query.mode
        await self._ask_all(query, messages.Pause(mode, query.clear_cache))
        return json_response({"status": "paused"})

    async def _resume(self, call: Call) -> web.Response:
        await self._ask_all(read_query(call, Query), messages.Resume())
        return json_response({"status": "resumed"})

    async def _is_paused(self, call: Call) -> web.Response:
        return json_response(
            {"is_paused": any(a.is_paused for a in await self._ask_all(read_query(call, Query)))}
        )

    async def _sleep(self, call: Call) -> web.Response:
        query = read_query(call, requests.SleepQuery)
        await self._ask_all(query, messages.Sleep(query.level, query.mode))
        return json_response({"status": "sleeping"})

    async def _wake(self, call: Call) -> web.Response:
        query = read_query(call, requests.WakeQuery)
        answers = await self._ask_all(query, messages.WakeUp(list(query.tags)))
        return json_response({"status": "sleeping" if any(a.is_sleeping for a in answers) else "awake"})

    async def _is_sleeping(self, call: Call) -> web.Response:
        answers = await self._ask_all(read_query(call, Query))
        return json_response({"is_sleeping": any(answer.is_sleeping for answer in answers)})

    async def _reset(self, call: Call) -> web.Response:
        query = read_query(call, requests.ResetQuery)
        if query.reset_external:
            raise RequestError(
                "The KV tiers cannot be reset here. Their keys cover the weights, so none of them is stale.",
                "reset_external",
            )
        await self._ask_all(query, messages.ResetCache(query.reset_running_requests))
        return json_response({"success": True})

    async def _from_folder(self, call: Call) -> web.Response:
        version = await self._ask(
            call, messages.UpdateFromFolder(call.body.model_path, call.body.weight_version)
        )
        return json_response({"success": True, "message": "Weights updated", "weight_version": version})

    async def _join(self, call: Call) -> web.Response:
        info: requests.InitInfo = call.body.init_info
        if info.packed:
            raise RequestError(_UNPACKED, "init_info")
        if info.world_size != info.rank_offset + 1:
            raise RequestError(
                "The server joins as one rank, so `world_size` is `rank_offset` + 1.", "init_info"
            )
        place = info.master_address, info.master_port, info.rank_offset, info.world_size
        await self._ask(call, messages.Trainer(*place, info.backend, info.timeout_s))
        return json_response({"message": "Weight transfer initialized"})

    async def _start(self, call: Call) -> web.Response:
        await read_optional_body(call, requests.StartBody)
        await self._ask(call, messages.StartUpdate())
        return json_response({"message": "Weight update started"})

    async def _receive(self, call: Call) -> web.Response:
        info: requests.UpdateInfo = call.body.update_info
        if info.packed:
            raise RequestError(_UNPACKED, "update_info")
        if not len(info.names) == len(info.dtype_names) == len(info.shapes):
            raise RequestError("`names`, `dtype_names` and `shapes` differ in length.", "update_info")
        tensors = list(map(messages.Announced, info.names, info.dtype_names, info.shapes))
        await self._ask(call, messages.Broadcast(tensors, info.src))
        return json_response({"message": "Weights updated"})

    async def _finish(self, call: Call) -> web.Response:
        body = await read_optional_body(call, requests.FinishBody)
        version = await self._ask(call, messages.FinishUpdate(body.weight_version))
        return json_response({"message": "Weight update finished", "weight_version": version})

    async def _rename(self, call: Call) -> web.Response:
        version = await self._ask(call, messages.NameVersion(call.body.new_version))
        return json_response({"success": True, "new_version": version})

    async def _version(self, call: Call) -> web.Response:
        return json_response({"weight_version": await self._ask(call)})

    async def _size(self, call: Call) -> web.Response:
        self._stewards.named(read_query(call, requests.SizeQuery).model)
        return json_response({"world_size": 1})

    async def _load(self, call: Call) -> web.Response:
        body, model = call.body, self._adaptable(call)
        models = self._stewards.models
        taken = [
            name
            for each in models
            for name in (*each.names, *(() if each is model else each.edition.adapters))
        ]
        if body.lora_name in (*taken, *self._virtual_names):
            raise RequestError(f"{body.lora_name!r} is already the name of a model.", "lora_name")
        await self._stewards.ask(
            model, messages.LoadAdapter(body.lora_name, body.lora_path, body.load_inplace)
        )
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def _unload(self, call: Call) -> web.Response:
        name = call.body.lora_name
        await self._stewards.ask(self._adaptable(call, name), messages.UnloadAdapter(name))
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    def _adaptable(self, call: Call, holding: str | None = None) -> Model:
        named = self._stewards.named(read_query(call, Query).model)
        if not (able := [model for model in named if model in self._with_lora]):
            raise RequestError(
                "The model takes no adapters. Start the server with --enable-lora.", status=409
            )
        if holding:
            return next((model for model in able if holding in model.edition.adapters), able[0])
        if len(able) > 1:
            raise RequestError("Several models take adapters. Name one with `?model=NAME`.", "model")
        return able[0]
