// A browser starts no Worker from a page that was opened as a file, and the search runs in one. So
// there it runs in a hidden frame. Zensical knows this file by its name, and then downloads no other.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(address) {
      this.frame = Object.assign(document.createElement("iframe"), { hidden: true });
      document.body.append(this.frame);
      const inner = this.frame.contentWindow;
      inner.postMessage = (data) => setTimeout(() => this.onmessage?.({ data }));
      this.loaded = new Promise((onload) => {
        const script = inner.document.createElement("script");
        inner.document.head.append(Object.assign(script, { src: address, onload }));
      });
    }

    async postMessage(message) {
      const data = structuredClone(message);
      await this.loaded;
      this.frame.contentWindow?.dispatchEvent(new MessageEvent("message", { data }));
    }

    terminate() {
      this.frame.remove();
    }
  };
}
